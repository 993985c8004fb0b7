"""Checks OpenAI-style messages, and brings them into one plain form: a role, a text, reasoning and calls."""

import contextlib
import itertools
import json
from collections.abc import Mapping, Sequence

from saguaro.errors import PromptError
from saguaro.json_types import Json, JsonObject

Message = JsonObject

# Clients and templates differ in which of these keys they keep a message's reasoning under.
REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")
# The type of a part whose text stands for an image; see images.py.
IMAGE_KEY = "image key"
_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
# Templates that do not know a role tend to drop its message without a word.
_RENAMED = {"developer": "system", "function": "tool"}


def normalize(messages: Json) -> list[Message]:
    if not isinstance(messages, list | tuple) or not messages:
        raise PromptError("a conversation is a non-empty list of messages")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or message.get("role") not in _ROLES:
            raise PromptError(f"message {index} needs a role, one of {', '.join(_ROLES)}")
    question = question_of(messages)
    return [_message(message, index, is_question=index == question) for index, message in enumerate(messages)]


def reasoning_of(message: Message) -> str:
    return str(message.get(REASONING_KEYS[0], ""))


def with_reasoning(message: Message, reasoning: str) -> Message:
    """An empty one is taken out, since some templates go by the mere presence of a key."""
    rest = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    return rest | dict.fromkeys(REASONING_KEYS if reasoning else (), reasoning)


def is_plain_answer(message: Message) -> bool:
    return message["role"] == "assistant" and not message.get("tool_calls")


def merged(run: Sequence[Message]) -> Message:
    """One message with the text and the reasoning of all."""
    content = "\n\n".join(filter(None, (message["content"] for message in run)))
    reasoning = "\n\n".join(filter(None, map(reasoning_of, run)))
    return with_reasoning(run[-1] | run[0] | {"content": content}, reasoning)


def question_of(messages: Json) -> int | None:
    """The place of the user's message that is now to be answered. None if the turn is a tool's."""
    listed = messages if isinstance(messages, list | tuple) else []
    given = [str(message.get("role")) if isinstance(message, Mapping) else "" for message in listed]
    roles = [_RENAMED.get(role, role) for role in given]
    for index in reversed(range(len(roles))):
        if roles[index] == "user":
            return None if roles[index - 1 : index] == ["tool"] else index
        if roles[index] == "tool" or (roles[index] == "assistant" and index < len(roles) - 1):
            break
    return None


def _message(message: Message, index: int, is_question: bool) -> Message:
    # Some templates take the mere presence of a key for a tool call.
    plain = {key: value for key, value in message.items() if value not in (None, [])}
    role = plain["role"] = _RENAMED.get(message["role"], message["role"])
    content = message.get("content")
    if content is None and role not in ("assistant", "tool"):
        raise PromptError(f"message {index} has no content")
    reasoning = next((plain[key] for key in REASONING_KEYS if plain.get(key)), None)
    if role == "tool" and isinstance(content, Mapping):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if isinstance(content, list):
        thoughts = [part.get("thinking") for part in content if _kind(part) == "thinking"]
        reasoning = reasoning or "\n".join(_text(thought, index) for thought in thoughts)
        content = [part if is_question else _readable(part) for part in content if _kind(part) != "thinking"]
    plain["content"] = _text(content or plain.pop("refusal", content), index)
    if function := plain.pop("function_call", None):
        plain.setdefault("tool_calls", [{"function": function}])
    if "tool_calls" in plain:
        if not isinstance(plain["tool_calls"], list | tuple) or role != "assistant":
            raise PromptError(f"message {index}: tool_calls must be a list, in an assistant's message")
        plain["tool_calls"] = [_tool_call(call, index) for call in plain["tool_calls"]]
    return with_reasoning(plain, _text(reasoning, index))


def _text(content: Json, index: int) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    parts = content if isinstance(content, list) else [None]
    texts = list(map(_text_of, parts))
    if not all(isinstance(text, str) for text in texts):
        raise PromptError(f"message {index}: content must be text, or a list of text parts")
    # As in transformers, nothing stands between an image and what is beside it.
    gaps = ["" if IMAGE_KEY in map(_kind, pair) else "\n" for pair in itertools.pairwise(parts)]
    return "".join(gap + text for gap, text in zip(["", *gaps], texts, strict=False))


def _text_of(part: Json) -> Json:
    return part.get("text", part.get("refusal")) if isinstance(part, Mapping) else None


def _kind(part: Json) -> Json:
    return part.get("type") if isinstance(part, Mapping) else None


def _readable(part: Json) -> Json:
    """A part of the history, or a note in its place. Clients resend it, so a refusal would end the session."""
    kind = _kind(part)
    if not isinstance(kind, str) or kind == "text" or isinstance(_text_of(part), str):
        return part
    if isinstance(part.get("tool_name"), str):
        return {"text": f"[A reference to the tool {part['tool_name']}]"}
    what = kind.removeprefix("input_").removesuffix("_url")
    return {"text": f"[The {what:.40} here is left out: this model cannot read it]"}


def _tool_call(call: Json, index: int) -> JsonObject:
    function = call.get("function") if isinstance(call, Mapping) else None
    if _kind(call) == "custom" and isinstance(call.get("custom"), Mapping):
        function = {"name": call["custom"].get("name"), "arguments": {"input": call["custom"].get("input")}}
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise PromptError(f"message {index}: each tool call needs a function with a name")
    rest = {key: value for key, value in call.items() if key != "custom"}
    return rest | {"type": "function", "function": {**function, "arguments": _arguments(function.get("arguments"))}}


def _arguments(given: Json) -> Json:
    """Templates want an object. Anything else, such as a call that was cut short, becomes its one member."""
    for _ in range(2):  # some clients encode them twice
        if isinstance(given, str):
            with contextlib.suppress(ValueError, RecursionError):
                given = json.loads(given)
    if isinstance(given, Mapping):
        return given
    return {} if given in (None, "", []) else {"arguments": given}
