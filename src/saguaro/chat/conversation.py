"""Checks OpenAI-style messages, and brings them into one plain form: a role, a text, reasoning and calls."""

import json
from collections.abc import Mapping

from saguaro.errors import PromptError
from saguaro.json_types import Json, JsonObject

Message = JsonObject

# Clients and templates differ in which of these keys they keep a message's reasoning under.
REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")
_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
# Templates that do not know a role tend to drop its message without a word.
_RENAMED = {"developer": "system", "function": "tool"}


def normalize(messages: Json) -> list[Message]:
    if not isinstance(messages, list | tuple) or not messages:
        raise PromptError("a conversation is a non-empty list of messages")
    conversation = [_message(message, index) for index, message in enumerate(messages)]
    _name_results(conversation)
    return conversation


def with_reasoning(message: Message, reasoning: str) -> Message:
    return message | dict.fromkeys(REASONING_KEYS, reasoning)


def _message(message: Json, index: int) -> Message:
    if not isinstance(message, Mapping) or message.get("role") not in _ROLES:
        raise PromptError(f"message {index} needs a role, one of {', '.join(_ROLES)}")
    role = message["role"]
    if message.get("content") is None and role != "assistant":
        raise PromptError(f"message {index} has no content")
    # Some templates take the mere presence of a key for a tool call.
    plain = {key: value for key, value in message.items() if value not in (None, [])}
    plain["role"] = _RENAMED.get(role, role)
    content = message.get("content")
    if plain["role"] == "tool" and isinstance(content, list):
        content = [_readable(part) for part in content]
    plain["content"] = _text(content, index)
    if reasoning := next((plain[key] for key in REASONING_KEYS if plain.get(key)), None):
        plain = with_reasoning(plain, _text(reasoning, index))
    if "tool_calls" in plain:
        if not isinstance(plain["tool_calls"], list | tuple):
            raise PromptError(f"message {index}: tool_calls must be a list")
        plain["tool_calls"] = [_tool_call(call, index) for call in plain["tool_calls"]]
    return plain


def _text(content: Json, index: int) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    parts = content if isinstance(content, list) else [None]
    texts = [part.get("text", part.get("refusal")) if isinstance(part, Mapping) else None for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise PromptError(f"message {index}: content must be text, or a list of text parts")
    return "\n".join(map(str, texts))


def _readable(part: Json) -> Json:
    """A part of a tool's result, or a note in its place. Clients resend a result, so a refusal would end the session."""
    kind = part.get("type") if isinstance(part, Mapping) else None
    if not isinstance(kind, str) or kind == "text" or isinstance(part.get("text"), str):
        return part
    if isinstance(part.get("tool_name"), str):
        return {"text": f"[A reference to the tool {part['tool_name']}]"}
    what = kind.removeprefix("input_").removesuffix("_url")
    return {"text": f"[The {what:.40} here is left out: this model reads only text]"}


def _tool_call(call: Json, index: int) -> JsonObject:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping):
        raise PromptError(f"message {index}: each tool call needs a function")
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):  # a call that was cut short, whose text the message has too
            arguments = {}
    arguments = arguments if isinstance(arguments, Mapping) else {}
    return {**call, "type": "function", "function": {**function, "arguments": arguments}}


def _name_results(conversation: list[Message]) -> None:
    """Some templates want the tool's name on its result, where clients give only the call's id."""
    names = {}
    for message in conversation:
        for call in message.get("tool_calls", ()):
            names[str(call.get("id"))] = call["function"].get("name")
        if message["role"] == "tool" and (name := names.get(str(message.get("tool_call_id")))):
            message.setdefault("name", name)
