"""Parts a model's text into reasoning, answer and tool calls, as it arrives.

Only a format's own marks and separators are left out. What looks like a call and is none comes back as text, without
those marks.
"""

import re
from functools import partial

from saguaro.chat.blocks import Block, BlockWriter, Event
from saguaro.chat.calls import FENCE, CallReader
from saguaro.chat.cursor import SPACE, Cursor, Malformed, Waiting
from saguaro.chat.formats import BARE, CallMarks, ThinkingMarks
from saguaro.chat.quoting import Quoting
from saguaro.chat.reading import Reading
from saguaro.chat.strings import WORD

# A fence in any other language holds code for the user.
_CALL_FENCES = ("", "json", "xml", "tool_call", "tool_code")
_ELEMENT = re.compile(r"<(?:function|parameter)=([^<>\n]*)>")


class ReplyParser:
    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._cursor = Cursor()
        self._blocks = BlockWriter()
        self._reader = CallReader(self._cursor, self._blocks, reading.tools, reading.withheld)
        self.blocks = self._blocks.all
        self.call_ends = self._reader.ends
        self._quoting = Quoting()
        self._answer_closing: tuple[str, ...] = ()  # of an answer that has opened with a mark of its own
        self._steps = self._reply()
        # Places in the model's text.
        self.answer = range(0)  # of the latest block of answer text
        self._trial_start: int | None = None  # of the text that is being tried as calls
        self._tried_until = 0  # no text is tried twice, so that the time stays linear

    @property
    def position(self) -> int:
        """How much of the text has been read for good."""
        return self._cursor.at if self._trial_start is None else self._trial_start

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
        if not (reading.tools and reading.bare_calls) or self.answer:
            return False
        # Without its marks, a call counts only as the whole reply.
        names = (name + sign for name in reading.tools for sign in ("(", "{", "[ARGS]"))
        is_possible = yield from cursor.sees((FENCE, "[", "call:", *names), space)
        return bool(is_possible) and (yield from self._last_calls(start))

    def _reasoning(self, thinking: ThinkingMarks) -> Waiting[None]:
        """A call in it is only a thought, unless the reply ends with it: the model then forgot to close."""
        cursor = self._cursor
        reading = self._reading
        write = partial(self._blocks.write, "reasoning")
        if (yield from cursor.take_after_space(thinking.opening)):
            yield from cursor.take(thinking.pad)
        closings = (thinking.closing, thinking.pad + thinking.closing)
        next_blocks = (*reading.format.framing, *(reading.format.header or ())[:1])
        while mark := (yield from cursor.until((*closings, *next_blocks, *reading.inner_openings), write)):
            if mark in closings:
                break
            cursor.at -= len(mark)
            if mark.lstrip().startswith(next_blocks) or (yield from self._last_calls(cursor.at, thinking.closing)):
                break
            cursor.at += len(mark)
            write(mark)
        self._blocks.close()
        yield from cursor.take(thinking.gap, thinking.pad)
        if (around := reading.format.after_thinking) and (yield from cursor.take_after_space(around[0])):
            self._answer_closing = around[1:]

    def _answer(self) -> Waiting[None]:
        """Reads up to the end of the next calls, reasoning or framing mark."""
        cursor = self._cursor
        reading = self._reading
        own = reading.format
        openings = reading.inner_openings
        header = (own.header or ())[:1]
        unopened = ("\n{",) if reading.tools and reading.bare_calls and own.closing else ()
        marks = (*openings, *own.framing, *header, *unopened, *reading.stray_marks, *self._answer_closing)
        while mark := (yield from cursor.until(marks, self._write_answer)):
            start = cursor.at - len(mark)
            if mark in openings:
                if (yield from self._calls(openings[mark], start)):
                    return
            elif mark in own.framing:
                self._blocks.close()
                return
            elif mark in header:
                yield from self._header()
                return
            elif mark in unopened:
                if (yield from self._last_calls(start, needs=own.closing)):
                    return
                self._write_answer(mark)
            elif (yield from self._is_mention()):
                self._write_answer(mark)
            elif mark == own.thinking.opening:
                yield from cursor.take(own.thinking.pad)
                yield from self._reasoning(own.thinking)
                return
            elif not self.answer:
                yield from cursor.span(SPACE)
                return

    def _header(self) -> Waiting[None]:
        """Reads a header that is spelt otherwise than the format's table has it."""
        cursor = self._cursor
        own = self._reading.format
        assert own.header is not None
        self._blocks.close()
        channel = yield from cursor.span(WORD)
        mark, place = yield from cursor.next_of((*own.header, "\n"))
        if mark == own.header[1]:
            cursor.at = place + len(mark)
        if own.thinking.opening == channel.join(own.header):
            yield from self._reasoning(own.thinking)

    def _is_mention(self) -> Waiting[bool]:
        """Whether the answer only talks about the mark that has just been read."""
        return self._quoting.is_mention((yield from self._cursor.ahead(2)))

    def _write_answer(self, text: str, start: int | None = None) -> None:
        """The text ends where the cursor stands. It needs a `start` if marks have been taken out of it."""
        if not text:
            return
        start = self._cursor.at - len(text) if start is None else start
        goes_on = self._blocks.current is not None and self._blocks.current.kind == "text"
        self.answer = range(self.answer.start if goes_on else start, self._cursor.at)
        self._quoting.feed(text)
        self._blocks.write("text", text)

    def _calls(self, marks: CallMarks, start: int) -> Waiting[bool]:
        """Reads what follows an opening, and says whether it was well formed. If not, it is kept as text."""
        cursor = self._cursor
        own = self._reading.format
        is_own = marks is not BARE and (marks in own.marks or marks.opening in own.inner_marks)
        # Where a grammar holds the answer, a mark inside it is a part of its text.
        is_marked = is_own and (self._reading.bare_calls or not self.answer) and not self._quoting.in_code
        is_marked = is_marked and not (cursor.text[start] != "\n" and (yield from self._is_mention()))
        try:
            yield from self._reader.read(marks.closing, is_marked)
        except Malformed:
            is_begun = self._blocks.current is not None and self._blocks.current.kind == "call"
            if self._blocks.current is not None and is_begun:
                self._blocks.current.is_broken = True
            start = max([start, *self.call_ends[-1:]])
            if is_own and (is_begun or is_marked):
                yield from self._broken_call(marks, start)
            else:
                self._write_answer(cursor.text[start : cursor.at])
            if is_begun or is_marked:
                self._quoting = Quoting()  # a broken call may have left a quote open
            return False
        yield from cursor.take("\n")
        return True

    def _broken_call(self, marks: CallMarks, start: int) -> Waiting[None]:
        """Gives a call as text, up to its closing or to the next call, without the format's marks."""
        cursor = self._cursor
        own = self._reading.format
        mark, cursor.at = yield from cursor.next_of(tuple(filter(None, (marks.closing, own.opening, *own.framing))))
        if mark == marks.closing:
            cursor.at += len(mark)
        text = _ELEMENT.sub(r"\1 ", cursor.text[start : cursor.at].replace(marks.opening, ""))
        any_mark = "|".join(map(re.escape, (*own.inner_marks, *own.thinking[:2])))
        gap = "\n" if self.answer else ""
        if text := re.sub(any_mark, " ", text).strip():
            self._write_answer(gap + text, start)

    def _last_calls(self, start: int, closing: str = "", needs: str = "") -> Waiting[bool]:
        """If the reply has nothing but calls from `start` on, reads them. Otherwise it reads nothing.

        A `closing` of reasoning may follow them, but not stand among them. The mark that it `needs` must.
        """
        cursor = self._cursor
        if start < self._tried_until:
            return False
        resume = cursor.at
        self._trial_start = cursor.at = start
        trial = CallReader(cursor, BlockWriter(), self._reading.tools, self._reading.withheld)
        are_calls = yield from self._only_calls(trial, closing)
        if are_calls:
            text = cursor.text[start : trial.ends[-1]]
            are_calls = needs in text and not (closing and closing in text)
        self._tried_until = cursor.at
        self._trial_start = None
        cursor.at = start if are_calls else resume
        if are_calls:
            self._blocks.close()
            yield from self._only_calls(self._reader, closing)
        return are_calls

    def _only_calls(self, reader: CallReader, closing: str) -> Waiting[bool]:
        """Reads calls, each perhaps in a fence, and says whether the reply ends with them."""
        cursor = self._cursor
        own = self._reading.format
        openings = {marks.opening: marks for marks in self._reading.call_marks.values() if marks.opening}
        while True:
            is_fenced = yield from cursor.take_after_space(FENCE)
            if is_fenced and (yield from cursor.span(WORD)).lower() not in _CALL_FENCES:
                return False
            marks = openings.get((yield from cursor.take_after_space(*openings)))
            try:
                yield from reader.read((marks or own.marks[0]).closing, is_marked=marks in own.marks)
            except Malformed:
                return False
            yield from cursor.take_after_space(FENCE if is_fenced else "")
            is_closed = yield from cursor.take_after_space(closing)
            if (yield from cursor.only_space_is_left()):
                cursor.at = len(cursor.text)
                return True
            if is_closed:
                return False


def parse(reading: Reading, text: str) -> list[Block]:
    """The blocks of a whole reply."""
    parser = ReplyParser(reading)
    parser.feed(text, last=True)
    return parser.blocks
