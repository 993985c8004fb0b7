"""Parts a model's text into reasoning, answer and tool calls, as it arrives.

Only a format's own marks and separators are left out. What looks like a call and is none comes back as text.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial

from saguaro.chat import calls, formats
from saguaro.chat.blocks import Block, Blocks, Event
from saguaro.chat.cursor import SPACE, Cursor, Malformed, Waiting
from saguaro.chat.formats import CallMarks, Format, Thinking
from saguaro.chat.literals import GEMMA_QUOTE
from saguaro.chat.tools import Tool

_SEPARATORS = re.compile(r"[\s;,]*")


@dataclass(frozen=True)
class Reading:
    """How the replies to one prompt are to be read."""

    format: Format = formats.PLAIN
    tools: Mapping[str, Tool] = field(default_factory=dict)  # that may be called
    open_thinking: Thinking | None = None  # the prompt has opened it already
    continues: bool = False  # the prompt ends inside the reply
    bare_calls: bool = True  # an answer of bare JSON may be a call
    one_call: bool = False  # the reply ends with its first call
    is_raw: bool = False  # the prompt was no chat, so all is answer text

    @cached_property
    def thinkings(self) -> dict[str, Thinking]:
        """By their openings."""
        return {one.thinking.opening: one.thinking for one in formats.readable(self.format)}

    @cached_property
    def call_marks(self) -> dict[str, CallMarks]:
        """By the text that starts them."""
        every = [marks for one in formats.readable(self.format) for marks in one.marks] if self.tools else []
        return {marks.opening or "{": marks for marks in every if marks.opening or self.bare_calls}

    @cached_property
    def tags(self) -> frozenset[str]:
        """Those that the parser has to see, though the tokenizer may call them special."""
        marks = [*self.format.framing]
        marks += [mark for one in self.thinkings.values() for mark in (one.opening, one.closing)]
        if self.tools:
            marks += [mark for one in self.call_marks.values() for mark in (one.opening, one.closing)]
            marks += [self.format.head, "[ARGS]", "[CALL_ID]", GEMMA_QUOTE]
        return frozenset(formats.tags_in(*marks))


class ReplyParser:
    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._cursor = Cursor()
        self._blocks = Blocks()
        self._steps = self._reply()
        # Places in the model's text.
        self.answer = range(0)  # of the latest block of answer text
        self.call_ends: list[int] = []

    @property
    def blocks(self) -> list[Block]:
        return self._blocks.all

    @property
    def position(self) -> int:
        """How much of the text has been read."""
        return self._cursor.at

    def feed(self, text: str, last: bool = False) -> list[Event]:
        self._cursor.text += text
        self._cursor.is_whole = last
        next(self._steps, None)
        return self._blocks.take_events()

    def _reply(self) -> Waiting[None]:
        if self._reading.open_thinking is not None:
            yield from self._reasoning(self._reading.open_thinking)
        elif self._reading.continues or self._reading.is_raw:
            yield from self._answer()
        while (yield from self._cursor.ahead(1)):
            if not (yield from self._leading_block()):
                yield from self._answer()
        self._blocks.close()

    def _leading_block(self) -> Waiting[bool]:
        """Reads the reasoning or the calls that start here, and says whether any did."""
        cursor = self._cursor
        reading = self._reading
        start = cursor.at
        space = yield from cursor.measure(SPACE)
        mark = yield from cursor.sees([*reading.thinkings, *reading.call_marks], space)
        if mark in reading.thinkings:
            cursor.at += space + len(mark)
            yield from cursor.take(reading.thinkings[mark].pad)
            yield from self._reasoning(reading.thinkings[mark])
            return True
        if mark:
            cursor.at += space + len(reading.call_marks[mark].opening)
            return (yield from self._calls(reading.call_marks[mark], start))
        return False

    def _reasoning(self, thinking: Thinking) -> Waiting[None]:
        closings = (thinking.closing, thinking.pad + thinking.closing)
        yield from self._cursor.until(closings, partial(self._blocks.write, "reasoning"))
        self._blocks.close()
        yield from self._cursor.take(thinking.gap, thinking.pad)

    def _answer(self) -> Waiting[None]:
        """Reads up to the end of the next calls or framing mark."""
        reading = self._reading
        openings = {
            gap + marks.opening: marks
            for marks in reading.call_marks.values()
            for gap in ("", "\n", reading.format.gap if reading.format.gap.isspace() else "")
            if not marks.leads
        }
        while mark := (yield from self._cursor.until((*openings, *reading.format.framing), self._write_answer)):
            if mark not in openings:
                self._blocks.close()
                return
            if (yield from self._calls(openings[mark], self._cursor.at - len(mark))):
                return

    def _write_answer(self, text: str) -> None:
        """The text ends where the cursor stands."""
        goes_on = self._blocks.current is not None and self._blocks.current.kind == "text"
        self.answer = range(self.answer.start if goes_on else self._cursor.at - len(text), self._cursor.at)
        self._blocks.write("text", text)

    def _calls(self, marks: CallMarks, start: int) -> Waiting[bool]:
        """Reads what follows an opening, and says whether it was well formed. If not, it is kept as text."""
        try:
            yield from self._list_of_calls(marks)
        except Malformed:
            if self._blocks.current is not None and self._blocks.current.kind == "call":
                self._blocks.current.is_broken = True
            self._write_answer(self._cursor.text[max([start, *self.call_ends[-1:]]) : self._cursor.at])
            return False
        if marks.closing:
            yield from self._cursor.take_after_space(marks.closing)
        yield from self._cursor.take("\n")
        return True

    def _list_of_calls(self, marks: CallMarks) -> Waiting[None]:
        cursor = self._cursor
        in_brackets = yield from cursor.take_after_space("[")
        while True:
            yield from cursor.span(SPACE)
            read = calls.envelope if (yield from cursor.ahead(1)) == "{" else marks.read
            yield from read(cursor, calls.CallWriter(self._reading.tools, self._blocks))
            self._blocks.close()
            self.call_ends.append(cursor.at)
            if in_brackets:
                if (yield from cursor.expect(",", "]")) == "]" or (yield from cursor.take_after_space("]")):
                    return
            else:
                separators = yield from cursor.measure(_SEPARATORS)
                if not (yield from cursor.sees("{", separators)):
                    return
                cursor.at += separators


def parse(reading: Reading, text: str) -> list[Block]:
    """The blocks of a whole reply."""
    parser = ReplyParser(reading)
    parser.feed(text, last=True)
    return parser.blocks
