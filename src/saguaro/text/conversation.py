"""Brings OpenAI-style messages into the form that chat templates expect."""

import json
from collections.abc import Mapping
from typing import Any

from saguaro.errors import PromptError

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
# Templates that do not know a role tend to drop its message without a word.
_RENAMED = {"developer": "system", "function": "tool"}


def normalize(messages: Any) -> list[dict[str, Any]]:
    if not isinstance(messages, list | tuple) or not messages:
        raise PromptError("a conversation is a non-empty list of messages")
    return [_message(message, index) for index, message in enumerate(messages)]


def _message(message: Any, index: int) -> dict[str, Any]:
    if not isinstance(message, Mapping) or message.get("role") not in _ROLES:
        raise PromptError(f"message {index} needs a role, one of {', '.join(_ROLES)}")
    role = message["role"]
    if message.get("content") is None and role != "assistant":
        raise PromptError(f"message {index} has no content")
    # Some templates take the mere presence of a key for a tool call.
    plain = {key: value for key, value in message.items() if value not in (None, [])}
    plain |= {"role": _RENAMED.get(role, role), "content": _text(message.get("content"), index)}
    if "tool_calls" in plain:
        try:
            plain["tool_calls"] = [_tool_call(call) for call in plain["tool_calls"]]
        except (AttributeError, KeyError, TypeError):
            raise PromptError(f"message {index}: each tool call needs a function") from None
    return plain


def _text(content: Any, index: int) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    parts = content if isinstance(content, list) else [None]
    texts = [part.get("text", part.get("refusal")) if isinstance(part, Mapping) else None for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise PromptError(f"message {index}: content must be text, or a list of text parts")
    return "\n".join(map(str, texts))


def _tool_call(call: Mapping[str, Any]) -> dict[str, Any]:
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            arguments = {}
    return {**call, "function": {**call["function"], "arguments": arguments}}


def with_tools_spelt_out(conversation: list[dict[str, Any]], tools: Any) -> list[dict[str, Any]]:
    """For a template that knows nothing of tools: they, and past calls, become text in the Hermes form."""
    listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    offer = f"You may call these tools:\n<tools>\n{listed}\n</tools>\nWrite each call as {_tagged('NAME', {})}."
    spelt = [] if conversation[0]["role"] == "system" else [{"role": "system", "content": ""}]
    for message in conversation:
        calls = (call["function"] for call in message.get("tool_calls", []))
        role, text = (
            message["role"],
            message["content"] + "".join(_tagged(c.get("name"), c["arguments"]) for c in calls),
        )
        if role == "tool":
            role, text = "user", f"<tool_response>{text}</tool_response>"
        spelt.append({"role": role, "content": text})
    spelt[0]["content"] = f"{spelt[0]['content']}\n\n{offer}".lstrip()
    return spelt


def _tagged(name: Any, arguments: Any) -> str:
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}</tool_call>"
