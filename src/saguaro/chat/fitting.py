"""Rewrites a conversation and its documents so that the template neither refuses them nor drops a part.

No step moves anything ahead of an earlier turn, so a longer conversation starts with the same tokens as a shorter one.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence

from saguaro.chat.capabilities import Capabilities
from saguaro.chat.conversation import Message, is_plain_answer, reasoning_of, with_reasoning
from saguaro.chat.formats import Format
from saguaro.chat.literals import as_json
from saguaro.chat.splices import Splices
from saguaro.chat.turns import RESULT_TAGS, fit_turns
from saguaro.errors import PromptError
from saguaro.json_types import Json, JsonMapping, JsonObject

Tools = Sequence[JsonMapping]

_DOCUMENT_KEYS = ("doc_id", "title")


def fit(
    conversation: list[Message], tools: Tools, capabilities: Capabilities, own: Format, splices: Splices
) -> list[Message]:
    """Its calls and results have been paired."""
    tools_are_text = bool(tools) and not capabilities.shows_tools
    if tools_are_text:
        conversation = _with_offer(conversation, tools, own)
    conversation = _with_speakers(conversation, capabilities)
    if any(message["role"] == "tool" or "tool_calls" in message for message in conversation):
        conversation = list(_with_lone_results_as_text(conversation, capabilities))
        if not capabilities.takes_any_id:
            conversation = [_with_short_ids(message) for message in conversation]
        if tools_are_text or not capabilities.shows_calls:
            conversation = [_calls_as_text(message, own) for message in conversation]
        elif not capabilities.shows_several_calls:
            conversation = list(_one_call_a_message(conversation))
        if tools_are_text or not capabilities.shows_results:
            conversation = [_result_as_text(message) for message in conversation]
    conversation = fit_turns(conversation, capabilities, splices)
    if any("tool_calls" in message for message in conversation) and not capabilities.shows_text_before_calls:
        conversation = list(_with_text_before_calls(conversation, capabilities, own, splices))
    return conversation


def with_instruction(conversation: list[Message], instruction: str) -> list[Message]:
    """Adds it to the system message. Without one the template has its own, so it then opens the user's first."""
    first, *rest = conversation
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{instruction}".lstrip()}, *rest]
    if first["role"] == "user":
        return [first | {"content": f"{instruction}\n\n{first['content']}"}, *rest]
    return [{"role": "user", "content": instruction}, *conversation]


def with_reasoning_as_text(conversation: list[Message], own: Format, in_past_turns: bool) -> list[Message]:
    """For a template that reads reasoning only from a message's text."""
    users = [place for place, message in enumerate(conversation) if message["role"] == "user"]
    start = 0 if in_past_turns or not users else users[-1]
    return [*conversation[:start], *(_reasoning_as_text(message, own) for message in conversation[start:])]


def _reasoning_as_text(message: Message, own: Format) -> Message:
    if message["role"] != "assistant" or not reasoning_of(message):
        return message
    return with_reasoning(message, "") | {"content": own.write_thinking(reasoning_of(message)) + message["content"]}


def _with_offer(conversation: list[Message], tools: Tools, own: Format) -> list[Message]:
    listed = "\n".join(map(as_json, tools))
    offer = (
        f"You may call these tools:\n<tools>\n{listed}\n</tools>\nWrite each call as {own.write('NAME', {})}. "
        "The user then sends you its result. Use the result to answer in plain words."
    )
    if not conversation or conversation[0]["role"] != "system":
        return [{"role": "system", "content": offer}, *conversation]
    return with_instruction(conversation, offer)


def _with_speakers(conversation: list[Message], capabilities: Capabilities) -> list[Message]:
    """Where several users speak, their names tell them apart."""
    names = {str(message["name"]) for message in conversation if message["role"] == "user" and message.get("name")}
    if len(names) < 2 or capabilities.shows_names:
        return conversation
    return [_with_name_in_text(message) if message["role"] == "user" else message for message in conversation]


def _with_name_in_text(message: Message) -> Message:
    return message | {"content": f"{message['name']}: {message['content']}"} if message.get("name") else message


def _with_lone_results_as_text(conversation: list[Message], capabilities: Capabilities) -> Iterator[Message]:
    """A result that answers none of the calls before it must not be taken for theirs."""
    results_left = 0  # that may follow the latest other message
    for message in conversation:
        if message["role"] != "tool":
            may_have_calls_as_text = is_plain_answer(message) and capabilities.shows_lone_results
            results_left = len(conversation) if may_have_calls_as_text else len(message.get("tool_calls", ()))
            yield message
        else:
            results_left -= 1
            yield message if results_left >= 0 else _result_as_text(_with_name_in_text(message))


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


def _calls_as_text(message: Message, own: Format) -> Message:
    functions = [call["function"] for call in message.get("tool_calls", ())]
    written = [own.write(function["name"], function["arguments"]) for function in functions]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": own.gap.join(filter(None, [message["content"], *written]))}


def _result_as_text(message: Message) -> Message:
    if message["role"] != "tool":
        return message
    return {"role": "user", "content": message["content"].join(RESULT_TAGS)}


def _one_call_a_message(conversation: list[Message]) -> Iterator[Message]:
    """Each call is followed by its own result."""
    messages = iter(conversation)
    for message in messages:
        if "tool_calls" not in message:
            yield message
        for call in message.get("tool_calls", ()):
            yield message | {"tool_calls": [call]}
            if result := next(messages, None):
                yield result
            message = {"role": "assistant", "content": ""}


def _with_text_before_calls(
    conversation: list[Message], capabilities: Capabilities, own: Format, splices: Splices
) -> Iterator[Message]:
    """For a template that would drop the text beside a call, refuse it, or put it after the result."""
    answers = [place for place, message in enumerate(conversation) if is_plain_answer(message)]
    can_splice = bool(own.opening) and not own.framing and capabilities.writes_before_call(own.opening)
    for place, message in enumerate(conversation):
        text = message["content"]
        if not (text and "tool_calls" in message):
            yield message
        elif can_splice:
            first, *rest = message["tool_calls"]
            function = first["function"] | {"name": splices.before(own.opening, text) + first["function"]["name"]}
            yield message | {"content": "", "tool_calls": [first | {"function": function}, *rest]}
        elif capabilities.shows_reasoning and not (answers and place < answers[-1]):
            # Such a template keeps the reasoning until the model has answered.
            yield with_reasoning(message, "\n\n".join(filter(None, [reasoning_of(message), text]))) | {"content": ""}
        else:
            yield {"role": "assistant", "content": text}
            yield message | {"content": ""}


def fit_documents(documents: Json, capabilities: Capabilities) -> list[JsonObject]:
    """A template shows only some of a document's fields. Those that it would drop go at the head of the text."""
    if not isinstance(documents, list | tuple) or not all(isinstance(one, str | Mapping) for one in documents):
        raise PromptError('documents must be a list of texts, or of objects such as {"title": ..., "text": ...}')
    if not capabilities.shows_in_document("text"):
        raise PromptError("this model's chat template has no place for documents; put their text in a message")
    given = [{"text": one} if isinstance(one, str) else dict(one) for one in documents]
    if capabilities.shows_in_document("any_other_key"):
        return given
    shown = {"text", *filter(capabilities.shows_in_document, _DOCUMENT_KEYS)}
    fitted = []
    for number, document in enumerate(given, 1):
        lines = [f"{key}: {value}" for key, value in document.items() if key not in shown]
        text = "\n".join([*lines, str(document.get("text", ""))])
        fitted.append({"doc_id": number, "title": ""} | document | {"text": text})
    return fitted
