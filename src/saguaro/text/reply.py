"""Parts a chat model's text into reasoning, answer and tool calls. How the text is cut into pieces makes no difference.

Calls come as Qwen and Hermes write them, in <tool_call> tags, or as Llama 3 does, as an answer of bare JSON.
"""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

THINK, THINK_END = "<think>", "</think>"
_CALL, _CALL_END, _PYTHON_TAG = "<tool_call>", "</tool_call>", "<|python_tag|>"
_JSON = json.JSONDecoder(strict=False)


class ToolCall(NamedTuple):
    name: str
    arguments: str  # JSON


@dataclass
class Parts:
    reasoning: str = ""
    answer: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """Each state takes what it can from the unread text, and says whether it passed on to another."""

    def __init__(self, tools: Collection[str] = (), thinking: bool = False) -> None:
        """`thinking` says that the prompt has already opened the reasoning."""
        self._tools = tools
        self._unread, self._last, self._has_called = "", False, False
        self._state: Callable[[Parts], bool] = self._before_reasoning if thinking else self._start

    def feed(self, text: str, last: bool = False) -> Parts:
        self._unread, self._last, parts = self._unread + text, last, Parts()
        while self._state(parts):
            pass
        return parts

    def _start(self, parts: Parts) -> bool:
        text = self._unread.lstrip()
        if text.startswith(THINK):
            return self._go(self._before_reasoning, text.removeprefix(THINK))
        return not self._may_become(text, THINK) and self._go(self._answer_start, self._unread)

    def _before_reasoning(self, parts: Parts) -> bool:
        return bool(self._unread.strip()) and self._go(self._reasoning, self._unread.lstrip())

    def _reasoning(self, parts: Parts) -> bool:
        text, found = self._take_until(THINK_END)
        parts.reasoning += text
        return found and self._go(self._before_answer, self._unread)

    def _before_answer(self, parts: Parts) -> bool:
        return bool(self._unread.strip()) and self._go(self._answer_start, self._unread.lstrip())

    def _answer_start(self, parts: Parts) -> bool:
        text = self._unread.lstrip()
        if self._tools and text.startswith(("{", _PYTHON_TAG)):
            if not self._last:
                return False
            calls = self._calls(text.removeprefix(_PYTHON_TAG))
            parts.calls += calls
            return self._go(self._answer, "" if calls else self._unread)
        return not (self._tools and self._may_become(text, _PYTHON_TAG)) and self._go(self._answer, self._unread)

    def _answer(self, parts: Parts) -> bool:
        if not self._tools:
            parts.answer, self._unread = parts.answer + self._unread, ""
            return False
        text, found = self._take_until(_CALL)
        parts.answer += text.rstrip() if self._has_called and self._last else text
        return found and self._go(self._call, self._unread)

    def _call(self, parts: Parts) -> bool:
        # The closing tag may also stand inside a string, and a model may end without one.
        ends = [match.start() for match in re.finditer(_CALL_END, self._unread)] + [len(self._unread)] * self._last
        for end in ends:
            if calls := self._calls(self._unread[:end]):
                parts.calls += calls
                self._has_called = True
                return self._go(self._answer, self._unread[end + len(_CALL_END) :])
        if self._last:  # what is no call is still shown
            parts.answer, self._unread = parts.answer + _CALL + self._unread, ""
        return False

    def _go(self, state: Callable[[Parts], bool], unread: str) -> bool:
        self._state, self._unread = state, unread
        return True

    def _may_become(self, text: str, tag: str) -> bool:
        return not self._last and tag.startswith(text)

    def _take_until(self, tag: str) -> tuple[str, bool]:
        """Leaves unread what may turn out to be the tag, or the space before it."""
        before, found, after = self._unread.partition(tag)
        if found or self._last:
            self._unread = after
            return before.rstrip() if found else before, bool(found)
        begun = max(size for size in range(len(tag)) if before.endswith(tag[:size]))
        sure = before[: len(before) - begun].rstrip()
        self._unread = before[len(sure) :]
        return sure, False

    def _calls(self, text: str) -> list[ToolCall]:
        """None, unless the text is nothing but calls of known tools."""
        calls: list[ToolCall] = []
        while text := text.lstrip("; ,\t\r\n"):
            try:
                value, end = _JSON.raw_decode(text)
                calls += map(self._as_call, value if isinstance(value, list) else [value])
            except (ValueError, RecursionError):
                return []
            text = text[end:]
        return calls

    def _as_call(self, value: Any) -> ToolCall:
        if not (isinstance(value, dict) and isinstance(value.get("name"), str) and value["name"] in self._tools):
            raise ValueError
        arguments = value.get("arguments", value.get("parameters", {}))
        arguments = _JSON.decode(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(arguments, dict):
            raise ValueError
        return ToolCall(value["name"], json.dumps(arguments, ensure_ascii=False, allow_nan=False))
