"""What the protocols share in turning their histories into OpenAI-style messages."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from saguaro.chat.images import is_image
from saguaro.chat.literals import as_json
from saguaro.codec import limits
from saguaro.codec.bodies import Object
from saguaro.codec.refusal import Refusal
from saguaro.server.parsing import check_calls


def text_part(text: str) -> Object:
    return {"type": "text", "text": text}


def function_call(call_id: str, name: str, arguments: Any) -> Object:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_result(call_id: str | None, content: str | list[Object]) -> Object:
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def as_text(record: Any) -> str:
    """A record that has no place in a chat, such as what a provider's tool found, in JSON for the model to read."""
    return as_json(_without_opaque_data(record))


def _without_opaque_data(record: Any) -> Any:
    if isinstance(record, list):
        return [_without_opaque_data(item) for item in record]
    if not isinstance(record, dict):
        return record
    return {
        key: _without_opaque_data(value)
        for key, value in record.items()
        if value is not None and not _is_opaque(key, value, record)
    }


def _is_opaque(key: str, value: Any, record: Object) -> bool:
    if key == "data":
        return record.get("type") == "base64"
    return key.startswith("encrypted_") or key == "cache_control" or (key == "url" and str(value).startswith("data:"))


def collected(messages: Iterable[Object], field: str) -> list[Object]:
    """One turn of a protocol's may hold many messages, so they are counted here, as they are made."""
    made = list(itertools.islice(messages, limits.MESSAGES + 1))
    if len(made) > limits.MESSAGES:
        raise Refusal(400, f"{field}: there are more than {limits.MESSAGES} messages and results of tools", field)
    check_calls(made)
    _check_question(made, field)
    return made


def _check_question(messages: Sequence[Object], field: str) -> None:
    """A question about a PDF or the like is refused. Anywhere else that becomes a note, and the session goes on."""
    roles = [message["role"] for message in messages[-2:]]
    if roles[-1:] != ["user"] or "tool" in roles or isinstance(messages[-1]["content"], str):
        return
    for part in messages[-1]["content"]:
        if "text" not in part and not is_image(part):
            raise Refusal(
                400, f"content of the type {part['type']!r:.80} is not supported; only text and images are", field
            )


class AssistantTurn:
    """Collects the reasoning, text and calls that follow each other, which are one message of the assistant's."""

    def __init__(self) -> None:
        self.thoughts: list[str] = []
        self.parts: list[Object] = []
        self.calls: list[Object] = []

    def take(self) -> list[Object]:
        """The message so far, if there is one. A new one starts."""
        if not (self.thoughts or self.parts or self.calls):
            return []
        reasoning = "\n".join(filter(None, self.thoughts)) or None
        message = {"role": "assistant", "content": self.parts, "reasoning": reasoning, "tool_calls": self.calls}
        self.thoughts, self.parts, self.calls = [], [], []
        return [message]


def without_old_reasoning(messages: list[Object], kept_turns: int) -> list[Object]:
    """A turn starts at a message of the user's, and goes on through calls and their results."""
    starts = [place for place, message in enumerate(messages) if message["role"] == "user"]
    cut = starts[-kept_turns] if 0 < kept_turns <= len(starts) else 0
    return [message | {"reasoning": None} for message in messages[:cut]] + messages[cut:]
