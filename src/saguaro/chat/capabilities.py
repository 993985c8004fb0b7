"""Finds out what a chat template can take, by rendering small conversations and looking at what comes out."""

import itertools
import sys
from collections.abc import Callable
from functools import cached_property
from os.path import commonprefix
from types import FrameType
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
_SYSTEM = {"role": "system", "content": _FIRST}
_ANSWER = {"role": "assistant", "content": _SECOND}
# The names under which templates read whether the model is to reason.
SWITCHES = ("enable_thinking", "thinking", "enable_reasoning")


class Capabilities:
    def __init__(self, render: Render, with_tools: bool = False) -> None:
        """A template may behave otherwise when it is given tools, and a checkpoint may have a second one for them."""
        self._render = render
        self._variables: JsonObject = {"add_generation_prompt": True} | ({"tools": [_TOOL]} if with_tools else {})

    @cached_property
    def shows_tools(self) -> bool:
        return self._shows([_QUESTION], _NAME, tools=[_TOOL])

    @cached_property
    def takes_bare_tools(self) -> bool:
        """Tools with no description and no parameters."""
        return self._shows([_QUESTION], _NAME, tools=[{"type": "function", "function": {"name": _NAME}}])

    @cached_property
    def takes_unwrapped_tools(self) -> bool:
        """Tools that are not under the key `function`."""
        return self._shows([_QUESTION], _NAME, tools=[_TOOL["function"]])

    def with_parameters(self, parameters: JsonObject) -> str:
        """The prompt for a tool that has these. Empty if the template fails on them."""
        function = {"name": _NAME, "description": "A tool.", "parameters": parameters}
        return self._try([_QUESTION], tools=[{"type": "function", "function": function}]) or ""

    def shows_in_document(self, key: str) -> bool:
        document = {"doc_id": 1, "title": "A title", "text": "A text."} | {key: _FIRST}
        return self._shows([_QUESTION], _FIRST, documents=[document])

    @cached_property
    def shows_calls(self) -> bool:
        return self._shows(_round_trip(_NINE_CHARACTERS), _ARGUMENT)

    @cached_property
    def shows_results(self) -> bool:
        return self._shows(_round_trip(_NINE_CHARACTERS), _RESULT)

    @cached_property
    def shows_lone_results(self) -> bool:
        """After an assistant's message that has its call as text."""
        result = _round_trip(_NINE_CHARACTERS)[-1]
        return self._shows([_QUESTION, _ANSWER, result, _ANSWER, _QUESTION], _SECOND, _RESULT, _SECOND)

    @cached_property
    def takes_any_id(self) -> bool:
        return self._shows(_round_trip("call_of_any_length"), _RESULT)

    @cached_property
    def shows_several_calls(self) -> bool:
        """In one message."""
        return self._shows(_round_trip(_NINE_CHARACTERS, "zq0000002"), _ARGUMENT, _ARGUMENT)

    @cached_property
    def shows_text_before_calls(self) -> bool:
        """In past turns too, and beside reasoning."""
        question, calling, result = _round_trip(_NINE_CHARACTERS)
        calling = with_reasoning(calling, _THOUGHT) | {"content": _FIRST}
        return self._shows([question, calling, result, _ANSWER, question], _FIRST, _ARGUMENT)

    def writes_before_call(self, opening: str) -> bool:
        """Whether a call's name comes after this mark."""
        return self._shows(_round_trip(_NINE_CHARACTERS), _QUESTION["content"], opening, _NAME, _ARGUMENT)

    @cached_property
    def shows_reasoning(self) -> bool:
        """In the turn that is going on."""
        question, calling, result = _round_trip(_NINE_CHARACTERS)
        answer = with_reasoning(_ANSWER, _THOUGHT)
        return self._shows([question, with_reasoning(calling, _THOUGHT), result], _THOUGHT) or self._shows(
            [question, answer], _THOUGHT, add_generation_prompt=False
        )

    @cached_property
    def keeps_reasoning_in_content(self) -> bool:
        """As a part of type `thinking`, in past turns too."""
        parts = [{"type": "thinking", "thinking": _THOUGHT}, {"type": "text", "text": _SECOND}]
        text = self._try([_QUESTION, {"role": "assistant", "content": parts}, _QUESTION]) or ""
        return _THOUGHT in text and str(parts[0]) not in text and '"thinking"' not in text

    @cached_property
    def switches(self) -> list[str]:
        """The variables that turn its reasoning on and off."""
        return [name for name in SWITCHES if len({self._switched([_QUESTION], name, on) for on in (True, False)}) > 1]

    def lost_instruction(self, has_system: bool, **variables: Any) -> str:
        """The words with which it asks for reasoning, if it leaves them out beside a system message, tools or such."""
        messages = [_SYSTEM, _QUESTION] if has_system else [_QUESTION]
        for name in self.switches:
            if self._switched(messages, name, True, **variables) == self._switched(messages, name, False, **variables):
                on, off = (self._switched([_QUESTION], name, value) for value in (True, False))
                start = len(commonprefix([on, off]))  # noqa: RUF071
                end = len(commonprefix([on[start:][::-1], off[start:][::-1]]))  # noqa: RUF071
                return on[start : len(on) - end].strip()
        return ""

    @cached_property
    def shows_system(self) -> bool:
        return self._shows([_SYSTEM, _QUESTION], _FIRST)

    @cached_property
    def shows_system_to_the_end(self) -> bool:
        """Even if the last message is not the user's."""
        return self._shows([_SYSTEM, _QUESTION, _ANSWER], _FIRST)

    @cached_property
    def shows_names(self) -> bool:
        """Of users."""
        return self._shows([_QUESTION | {"name": _FIRST}], _FIRST)

    @cached_property
    def shows_system_anywhere(self) -> bool:
        """More than one system message, each where it stands."""
        first, second = ({"role": "system", "content": text} for text in (_FIRST, _SECOND))
        answer = {"role": "assistant", "content": _RESULT}
        after_answer = self._shows([first, _QUESTION, answer, second, _QUESTION], _FIRST, _RESULT, _SECOND)
        return after_answer and self._shows([_QUESTION, second, _QUESTION], _SECOND)

    @cached_property
    def needs_alternation(self) -> bool:
        twice = [{"role": "user", "content": text} for text in (_FIRST, _SECOND)]
        return self._shows(twice[:1], _FIRST) and not self._shows(twice, _FIRST, _SECOND)

    @cached_property
    def takes_no_user(self) -> bool:
        """A conversation in which the user says nothing."""
        _, calling, result = _round_trip(_NINE_CHARACTERS)
        thought = [_THOUGHT] if self.shows_reasoning and self.shows_calls else []
        tool = [_NAME] if "tools" in self._variables and self.shows_tools else []
        takes_calls = not thought or self._shows([with_reasoning(calling, _THOUGHT), result], *thought)
        return takes_calls and self._shows([_SYSTEM], _FIRST) and self._shows([_SYSTEM], *tool)

    @cached_property
    def takes_answer_first(self) -> bool:
        """It does not refuse one, nor take it for the user's."""
        as_user = self._try([_SYSTEM, _ANSWER | {"role": "user"}, _QUESTION])
        answer_first = [_SYSTEM, _ANSWER, _QUESTION]
        return self._shows(answer_first, _FIRST, _SECOND) and self._try(answer_first) != as_user

    @cached_property
    def takes_answers_in_a_row(self) -> bool:
        """And opens the second as it does the first."""
        text = self._try([_QUESTION, _ANSWER, _ANSWER, _QUESTION]) or ""
        before = text.split(_SECOND)[:-1]
        return len(before) == 2 and before[0][-6:] == before[1][-6:]

    @cached_property
    def takes_user_after_result(self) -> bool:
        return self._shows([*_round_trip(_NINE_CHARACTERS), _SYSTEM | {"role": "user"}], _RESULT, _FIRST)

    @cached_property
    def takes_empty_answers(self) -> bool:
        return self._try([_QUESTION, {"role": "assistant", "content": ""}, _QUESTION]) is not None

    @cached_property
    def answer_ending(self) -> str | None:
        """What it puts after an answer, if it puts nothing before one."""
        question, answered = (
            self._try(messages, add_generation_prompt=False) or "" for messages in ([_QUESTION], [_QUESTION, _ANSWER])
        )
        return answered.removeprefix(question + _SECOND) if answered.startswith(question + _SECOND) else None

    @cached_property
    def work_per_pair(self) -> float:
        """Of messages. It is zero unless the template goes through the conversation again for each message."""
        question, *exchange = _round_trip(_NINE_CHARACTERS)
        step = 32  # messages
        short, middling, long = (self._work([question, *exchange * (times * step // 2)]) for times in (1, 2, 3))
        return round(max(0, long - 2 * middling + short) / (2 * step**2), 1)

    @cached_property
    def turn_end(self) -> str | None:
        """The tag that it puts after an answer."""
        text = self._try([_QUESTION, {"role": "assistant", "content": _FIRST}], add_generation_prompt=False)
        tag = formats.TAG.match((text or "").partition(_FIRST)[2].lstrip())
        return tag[0] if tag else None

    def takes_effort(self, effort: str) -> bool:
        return self._try([_QUESTION], reasoning_effort=effort) is not None

    def _switched(self, messages: list[Message], name: str, is_on: bool, **variables: Any) -> str:
        return self._try(messages, **{"tools": None, name: is_on} | variables) or ""

    def _work(self, messages: list[Message]) -> int:
        """The lines of the template that run. Unlike its time, their number is the same on a busy machine."""
        lines = itertools.count()

        def count_line(frame: FrameType, event: str, argument: Any) -> Any:
            if frame.f_code.co_filename != "<template>":
                return None
            next(lines)
            return count_line

        previous = sys.gettrace()
        sys.settrace(count_line)
        try:
            self._try(messages)
        finally:
            sys.settrace(previous)
        return next(lines)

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
            return self._render(messages, self._variables | variables)
        except Exception:  # a template is a program, and may raise anything
            return None


def _round_trip(*ids: str) -> list[Message]:
    function = {"name": _NAME, "arguments": {"word": _ARGUMENT}}
    calls = [{"id": one, "type": "function", "function": function} for one in ids]
    results = [{"role": "tool", "tool_call_id": one, "name": _NAME, "content": _RESULT} for one in ids]
    return [_QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}, *results]
