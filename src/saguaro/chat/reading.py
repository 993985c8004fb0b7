"""How the replies to one prompt are to be read: which marks count, and which tools may be called."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from saguaro.chat import formats
from saguaro.chat.formats import CallMarks, Format, ThinkingMarks
from saguaro.chat.strings import GEMMA_QUOTE
from saguaro.chat.tools import Tool


@dataclass(frozen=True)
class Reading:
    format: Format = formats.PLAIN
    tools: Mapping[str, Tool] = field(default_factory=dict)  # that may be called
    open_thinking: ThinkingMarks | None = None  # the prompt has opened it already
    continues: bool = False  # the prompt ends inside the reply
    bare_calls: bool = True  # a call needs no marks; false where a grammar holds the answer, which is then left whole
    one_call: bool = False  # the reply ends with its first call
    is_raw: bool = False  # the prompt was no chat, so all is answer text
    thinks: bool = True  # the model's template knows of reasoning
    withheld: frozenset[str] = frozenset()  # the tools that are offered, but may not be called this time

    @cached_property
    def thinkings(self) -> dict[str, ThinkingMarks]:
        """By their openings."""
        return {one.thinking.opening: one.thinking for one in formats.readable(self.format)}

    @cached_property
    def call_marks(self) -> dict[str, CallMarks]:
        """By the text that starts them."""
        every = [marks for one in formats.readable(self.format) for marks in one.marks] if self.tools else []
        return {marks.opening or "{": marks for marks in every if marks.opening or self.bare_calls}

    @cached_property
    def inner_openings(self) -> dict[str, CallMarks]:
        """Those that count after other text too, each with and without the gap that may stand before it."""
        gaps = ("", "\n", self.format.gap if self.format.gap.isspace() else "")
        return {gap + marks.opening: marks for marks in self.call_marks.values() for gap in gaps if not marks.leads}

    @cached_property
    def stray_marks(self) -> tuple[str, ...]:
        """The model's own marks, which are left out of an answer. Without tools, those of calls are plain text."""
        if self.is_raw or not self.bare_calls:
            return ()
        thinking = self.format.thinking
        of_thinking = (thinking.opening, *formats.tags_in(thinking.opening, thinking.closing)) if self.thinks else ()
        return (*of_thinking, *(self.format.inner_marks if self.tools or self.format.framing else ()))

    @cached_property
    def tags(self) -> frozenset[str]:
        """Those that the parser has to see, though the tokenizer may call them special."""
        marks = [*self.format.framing, *(self.format.after_thinking or ())]
        marks += [mark for one in self.thinkings.values() for mark in (one.opening, one.closing)]
        if self.tools:
            marks += [mark for one in self.call_marks.values() for mark in (one.opening, one.closing)]
            marks += [self.format.head, "[ARGS]", "[CALL_ID]", GEMMA_QUOTE]
        return frozenset(formats.tags_in(*marks))
