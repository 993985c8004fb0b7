"""Rewrites a conversation so that its template neither refuses it nor drops a part of it.

No step moves anything ahead of an earlier turn, so a longer conversation starts with the same tokens as a shorter one.
"""

import hashlib
import itertools
from collections.abc import Iterator, Sequence

from saguaro.chat.conversation import REASONING_KEYS, Message, with_reasoning
from saguaro.chat.formats import Format
from saguaro.chat.habits import Habits
from saguaro.chat.literals import as_json
from saguaro.json_types import Json, JsonMapping

Tools = Sequence[JsonMapping]


def fit(conversation: list[Message], tools: Tools, habits: Habits, model_format: Format) -> list[Message]:
    tools_are_text = bool(tools) and not habits.shows_tools
    if tools_are_text:
        conversation = _with_offer(conversation, tools, model_format)
    if any(message["role"] == "tool" or "tool_calls" in message for message in conversation):
        conversation = _fit_calls(conversation, habits, model_format, as_text=tools_are_text or not habits.shows_calls)
        if tools_are_text or not habits.shows_results:
            conversation = [_result_as_text(message) for message in conversation]
    if any(message["role"] == "system" for message in conversation[1:]) and not habits.shows_system_anywhere:
        conversation = with_one_system_message(conversation)
    if conversation[0]["role"] == "system" and not habits.shows_system:
        conversation = [conversation[0] | {"role": "user"}, *conversation[1:]]
        conversation = _alternating(conversation)
    return _alternating(conversation) if habits.needs_alternation else conversation


def filled_in(tool: JsonMapping) -> JsonMapping:
    """For a template that fails on a tool without a description or without parameters."""
    function = dict(tool.get("function", tool))
    function.setdefault("description", "")
    function["parameters"] = function.get("parameters") or {"type": "object", "properties": {}}
    return {"type": "function", "function": function}


def with_one_system_message(conversation: list[Message]) -> list[Message]:
    """The leading ones are merged. A later one stays where it is, as the user's words."""
    leading = list(itertools.takewhile(lambda message: message["role"] == "system", conversation))
    rest = [_as_user(message) if message["role"] == "system" else message for message in conversation[len(leading) :]]
    return [_merged(leading), *rest] if leading else rest


def _with_offer(conversation: list[Message], tools: Tools, model_format: Format) -> list[Message]:
    listed = "\n".join(map(as_json, tools))
    offer = (
        f"You may call these tools:\n<tools>\n{listed}\n</tools>\nWrite each call as {model_format.write('NAME', {})}. "
        "The user then sends you its result. Use the result to answer in plain words."
    )
    first, *rest = conversation
    if first["role"] != "system":
        return [{"role": "system", "content": offer}, *conversation]
    return [first | {"content": f"{first['content']}\n\n{offer}".lstrip()}, *rest]


def _fit_calls(conversation: list[Message], habits: Habits, model_format: Format, as_text: bool) -> list[Message]:
    if not habits.takes_any_id:
        conversation = [_with_short_ids(message) for message in conversation]
    if as_text:
        return [_calls_as_text(message, model_format) for message in conversation]
    if habits.wants_text_as_reasoning:
        conversation = [_text_as_reasoning(message) for message in conversation]
    if not habits.shows_several_calls:
        conversation = list(_one_call_a_message(conversation))
    return conversation


def _with_short_ids(message: Message) -> Message:
    """Mistral's templates want nine letters or digits."""

    def short(given: Json) -> str:
        text = str(given)
        if len(text) == 9 and text.isalnum():
            return text
        return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:9]

    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": short(call.get("id"))} for call in message["tool_calls"]]}
    if message["role"] == "tool":
        return message | {"tool_call_id": short(message.get("tool_call_id"))}
    return message


def _calls_as_text(message: Message, model_format: Format) -> Message:
    functions = [call["function"] for call in message.get("tool_calls", ())]
    written = [model_format.write(str(function.get("name")), function["arguments"]) for function in functions]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": model_format.gap.join(filter(None, [message["content"], *written]))}


def _result_as_text(message: Message) -> Message:
    if message["role"] != "tool":
        return message
    return {"role": "user", "content": f"<tool_response>{message['content']}</tool_response>"}


def _text_as_reasoning(message: Message) -> Message:
    if not ("tool_calls" in message and message["content"]):
        return message
    thoughts = filter(None, [message.get(REASONING_KEYS[0]), message["content"]])
    return with_reasoning(message, "\n\n".join(thoughts)) | {"content": ""}


def _one_call_a_message(conversation: list[Message]) -> Iterator[Message]:
    """Each call is followed by its own result."""
    place = 0
    while place < len(conversation):
        message = conversation[place]
        place += 1
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            yield message
            continue
        results: dict[str, list[Message]] = {}
        while place < len(conversation) and conversation[place]["role"] == "tool":
            results.setdefault(str(conversation[place].get("tool_call_id")), []).append(conversation[place])
            place += 1
        for call in calls:
            yield message | {"tool_calls": [call]}
            if own_results := results.get(str(call.get("id"))):
                yield own_results.pop(0)
            message = {"role": "assistant", "content": ""}
        yield from itertools.chain(*results.values())


def _alternating(conversation: list[Message]) -> list[Message]:
    """Merges what one side says in a row. A tool speaks for the user's side."""
    said = [message for message in conversation[:-1] if message["content"] or not _is_plain_answer(message)]
    runs: list[list[Message]] = []
    for message in [*said, conversation[-1]]:
        before = runs[-1][-1] if runs else {"role": None}
        follows_user = message["role"] == "user" and before["role"] in ("user", "tool")
        follows_answer = message["role"] == "assistant" and _is_plain_answer(before)
        if follows_user or follows_answer:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [_merged(run) for run in runs]


def _is_plain_answer(message: Message) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message


def _as_user(message: Message) -> Message:
    return message | {"role": "user"}


def _merged(run: list[Message]) -> Message:
    content = "\n\n".join(filter(None, (message["content"] for message in run)))
    return run[-1] | run[0] | {"content": content}
