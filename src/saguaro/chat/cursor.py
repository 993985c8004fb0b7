"""Reads a text that is still arriving.

Each method is a generator that yields whenever it needs more text. A parser built on them reads as if it had the whole
text, and how the text was cut into pieces makes no difference to it.
"""

import functools
import re
from collections.abc import Callable, Collection, Generator
from typing import TypeVar

_Result = TypeVar("_Result")
Waiting = Generator[None, None, _Result]
Write = Callable[[str], None]

SPACE = re.compile(r"\s*")


class Malformed(Exception):
    """The text is not what its opening promised."""


class Cursor:
    def __init__(self, text: str = "", is_whole: bool = False) -> None:
        self.text = text
        self.is_whole = is_whole  # no more will come
        self.at = 0

    def ahead(self, count: int) -> Waiting[str]:
        """The next characters, which stay unread. There are fewer only at the end."""
        while len(self.text) < self.at + count and not self.is_whole:
            yield
        return self.text[self.at : self.at + count]

    def measure(self, run: re.Pattern[str], offset: int = 0) -> Waiting[int]:
        """How far ahead the run ends that starts `offset` ahead. The pattern is a class of characters and a star."""
        end = self.at + offset
        while True:
            match = run.match(self.text, end)
            assert match is not None
            end = match.end()
            if end < len(self.text) or self.is_whole:
                return end - self.at
            yield

    def only_space_is_left(self, offset: int = 0) -> Waiting[bool]:
        space = yield from self.measure(SPACE, offset)
        return self.at + space == len(self.text)

    def span(self, run: re.Pattern[str]) -> Waiting[str]:
        """Reads the run that starts here."""
        start = self.at
        self.at += yield from self.measure(run)
        return self.text[start : self.at]

    def sees(self, marks: Collection[str], offset: int = 0) -> Waiting[str]:
        """The longest mark that stands `offset` characters ahead, or an empty string. It stays unread."""
        start = self.at + offset
        longest = max(map(len, marks), default=0)
        while True:
            known = self.text[start : start + longest]
            may_grow = any(len(mark) > len(known) and mark.startswith(known) for mark in marks)
            if self.is_whole or not may_grow:
                return max((mark for mark in marks if known.startswith(mark)), key=len, default="")
            yield

    def sees_after_space(self, marks: Collection[str], offset: int = 0) -> Waiting[str]:
        space = yield from self.measure(SPACE, offset)
        return (yield from self.sees(marks, space))

    def take(self, *marks: str) -> Waiting[str]:
        """Reads the longest mark that stands here, if any does."""
        mark = yield from self.sees(marks)
        self.at += len(mark)
        return mark

    def take_after_space(self, *marks: str) -> Waiting[str]:
        """The same past any white space, which stays unread if no mark follows it."""
        space = yield from self.measure(SPACE)
        mark = yield from self.sees(marks, space)
        if mark:
            self.at += space + len(mark)
        return mark

    def expect(self, *marks: str) -> Waiting[str]:
        mark = yield from self.take_after_space(*marks)
        if not mark:
            raise Malformed
        return mark

    def until(self, marks: tuple[str, ...], write: Write) -> Waiting[str]:
        """Passes on the text up to the next mark, and reads that mark. At the end it returns an empty string."""
        while True:
            start = _first_characters(marks).search(self.text, self.at)
            self._pass_on(start.start() if start else len(self.text), write)
            if start is not None:
                if mark := (yield from self.take(*marks)):
                    return mark
                self._pass_on(self.at + 1, write)
            elif self.is_whole:
                return ""
            else:
                yield

    def next_of(self, marks: tuple[str, ...]) -> Waiting[tuple[str, int]]:
        """The next mark and where it starts, or an empty string and the end. All stays unread."""
        scout = Cursor()
        scout.at = self.at
        search = scout.until(marks, lambda text: None)
        while True:
            scout.text, scout.is_whole = self.text, self.is_whole
            try:
                next(search)
            except StopIteration as found:
                return found.value, scout.at - len(found.value)
            yield

    def _pass_on(self, end: int, write: Write) -> None:
        start = self.at
        self.at = end
        if start < end:
            write(self.text[start:end])


@functools.cache
def _first_characters(marks: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join({re.escape(mark[0]) for mark in marks}) or "(?!)")
