"""Finds out what a chat template can take, by rendering small conversations and looking at what comes out."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from saguaro.chat import formats
from saguaro.chat.conversation import Message, with_reasoning
from saguaro.json_types import JsonObject

# Takes messages and the template's variables.
Render = Callable[[list[Message], JsonObject], str]

# Words that no template has of its own.
_FIRST, _SECOND, _THOUGHT, _RESULT = "Zqfirst", "Zqsecond", "Zqthought", "Zqresult"
_NAME, _ARGUMENT = "zqname", "Zqargument"
_QUESTION = {"role": "user", "content": "Zqquestion"}
_PARAMETERS = {"type": "object", "properties": {"word": {"type": "string", "description": "A word."}}, "required": []}
_TOOL = {"type": "function", "function": {"name": _NAME, "description": "A tool.", "parameters": _PARAMETERS}}
_NINE_CHARACTERS = "zq0000001"


class Habits:
    def __init__(self, render: Render) -> None:
        self._render = render

    @cached_property
    def shows_tools(self) -> bool:
        return self._shows([_QUESTION], _NAME, tools=[_TOOL])

    @cached_property
    def takes_bare_tools(self) -> bool:
        """Tools with no description and no parameters."""
        return self._shows([_QUESTION], _NAME, tools=[{"type": "function", "function": {"name": _NAME}}])

    @cached_property
    def shows_calls(self) -> bool:
        return self._shows(_round_trip(_NINE_CHARACTERS), _ARGUMENT)

    @cached_property
    def shows_results(self) -> bool:
        return self._shows(_round_trip(_NINE_CHARACTERS), _RESULT)

    @cached_property
    def takes_any_id(self) -> bool:
        return self._shows(_round_trip("call_of_any_length"), _RESULT)

    @cached_property
    def shows_several_calls(self) -> bool:
        """In one message."""
        return self._shows(_round_trip(_NINE_CHARACTERS, "zq0000002"), _ARGUMENT, _ARGUMENT)

    @cached_property
    def wants_text_as_reasoning(self) -> bool:
        """It shows the reasoning before a call, but would refuse or misplace text there."""
        question, calling, result = _round_trip(_NINE_CHARACTERS)
        thinking = with_reasoning(calling, _THOUGHT)
        shows_reasoning = self._shows([question, thinking, result], _THOUGHT)
        shows_both = self._shows([question, thinking | {"content": _FIRST}, result], _FIRST, _ARGUMENT)
        return shows_reasoning and not shows_both

    @cached_property
    def shows_system(self) -> bool:
        return self._shows([{"role": "system", "content": _FIRST}, _QUESTION], _FIRST)

    @cached_property
    def shows_system_anywhere(self) -> bool:
        """More than one system message, each where it stands."""
        first, second = ({"role": "system", "content": text} for text in (_FIRST, _SECOND))
        answer = {"role": "assistant", "content": _RESULT}
        return self._shows([first, _QUESTION, answer, second, _QUESTION], _FIRST, _RESULT, _SECOND)

    @cached_property
    def needs_alternation(self) -> bool:
        twice = [{"role": "user", "content": text} for text in (_FIRST, _SECOND)]
        return self._shows(twice[:1], _FIRST) and not self._shows(twice, _FIRST, _SECOND)

    @cached_property
    def turn_end(self) -> str | None:
        """The tag that it puts after an answer."""
        text = self._try([_QUESTION, {"role": "assistant", "content": _FIRST}], add_generation_prompt=False)
        tag = formats.TAG.match((text or "").partition(_FIRST)[2].lstrip())
        return tag[0] if tag else None

    def takes_effort(self, effort: str) -> bool:
        return self._try([_QUESTION], reasoning_effort=effort) is not None

    def _shows(self, messages: list[Message], *words: str, **variables: Any) -> bool:
        """Whether the words come out, in this order."""
        rest = self._try(messages, **variables) or ""
        for word in words:
            _, found, rest = rest.partition(word)
            if not found:
                return False
        return True

    def _try(self, messages: list[Message], **variables: Any) -> str | None:
        try:
            return self._render(messages, {"add_generation_prompt": True} | variables)
        except Exception:  # a template is a program, and may raise anything
            return None


def _round_trip(*ids: str) -> list[Message]:
    function = {"name": _NAME, "arguments": {"word": _ARGUMENT}}
    calls = [{"id": one, "type": "function", "function": function} for one in ids]
    results = [{"role": "tool", "tool_call_id": one, "name": _NAME, "content": _RESULT} for one in ids]
    return [_QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}, *results]
