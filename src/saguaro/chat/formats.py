"""How each family of models marks its reasoning and its tool calls. The parser and the grammars follow this table."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from saguaro.chat.literals import as_json
from saguaro.chat.strings import GEMMA_QUOTE
from saguaro.json_types import Json, JsonMapping

# A piece of a mark that a tokenizer may have as one token.
TAG = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])")


class ThinkingMarks(NamedTuple):
    opening: str
    closing: str
    pad: str = ""  # just inside each of the two marks
    gap: str = ""  # after the closing mark


class CallMarks(NamedTuple):
    """What stands around calls. Between them, a call is read in any format's syntax."""

    opening: str
    closing: str
    leads: bool = False  # it counts only where no answer text stands before it


class Pairs(NamedTuple):
    """Arguments that are written one by one, and not as a JSON object."""

    before: str  # with KEY in it
    after: str
    between: str
    quote: str | None  # around a string that is written raw; None if strings are JSON
    is_sorted: bool = False


@dataclass(frozen=True)
class Format:
    sign: str  # a chat template that has this text, or a tokenizer that has this token, is of this format
    marks: tuple[CallMarks, ...]  # the first is the one that we write
    head: str  # between the opening and the arguments, with NAME in it
    tail: str  # between the arguments and the closing
    pairs: Pairs | None = None
    gap: str = ""  # between text and a call, and between two calls
    thinking: ThinkingMarks = ThinkingMarks("<think>", "</think>", "\n", "\n\n")  # noqa: RUF009
    framing: tuple[str, ...] = ()  # marks that only part one block from the next
    header: tuple[str, str] | None = None  # what stands around any other header of a block
    answer_opening: str = ""
    after_thinking: tuple[str, str] | None = None  # what stands around an answer that follows reasoning
    turn_ends: tuple[str, ...] = ()  # tokens after which the model waits for a tool's result

    @property
    def opening(self) -> str:
        return self.marks[0].opening

    @property
    def closing(self) -> str:
        """As the model writes it before its turn ends."""
        closing = self.marks[0].closing
        return "" if closing in self.turn_ends else closing

    @property
    def tags(self) -> set[str]:
        """The tags in its marks of reasoning and of calls."""
        quote = self.pairs.quote if self.pairs else None
        return set(tags_in(*self.thinking, self.opening, self.closing, self.head, quote or ""))

    @property
    def inner_marks(self) -> tuple[str, ...]:
        """All that marks the parts of a call, and has no meaning outside one."""
        elements = ("<function=", "</function>", "<parameter=", "</parameter>") if self.opening == "<tool_call>" else ()
        ends = [mark for marks in self.marks for mark in (marks.opening, marks.closing)]
        quote = self.pairs.quote if self.pairs else None
        ids = "[CALL_ID]" if "[ARGS]" in self.head else ""
        tags = tags_in(*ends, self.head.replace("<function=NAME>", ""), quote or "", ids, *self.framing)
        return tuple(sorted({*tags, *elements}))

    def write_thinking(self, reasoning: str) -> str:
        opening, closing, pad, gap = self.thinking
        return f"{opening}{pad}{reasoning}{pad}{closing}{gap}"

    def write(self, name: str, arguments: JsonMapping) -> str:
        if self.pairs is None:
            body = as_json(arguments)
        else:
            body = self.pairs.between.join(_pair(self.pairs, key, value) for key, value in arguments.items())
        return f"{self.opening}{self.head.replace('NAME', name)}{body}{self.tail}{self.closing}"


def _pair(pairs: Pairs, key: str, value: Json) -> str:
    is_raw = isinstance(value, str) and pairs.quote is not None
    text = f"{pairs.quote}{value}{pairs.quote}" if is_raw else as_json(value)
    return f"{pairs.before.replace('KEY', key)}{text}{pairs.after}"


ENVELOPE_HEAD = '{"name": "NAME", "arguments": '
_TAGGED = CallMarks("<tool_call>", "</tool_call>")

# For a model that has no format of its own. Its system message then tells it this one.
PLAIN = Format(sign="", marks=(_TAGGED,), head=ENVELOPE_HEAD, tail="}")
HERMES = Format(sign="<tool_call>", marks=(_TAGGED,), head=f"\n{ENVELOPE_HEAD}", tail="}\n", gap="\n")
QWEN_XML = Format(
    sign="<parameter=",
    # Qwen3-Coder often leaves out the outer tag.
    marks=(_TAGGED, CallMarks("<function=", "</tool_call>")),
    head="\n<function=NAME>\n",
    tail="</function>\n",
    pairs=Pairs("<parameter=KEY>\n", "\n</parameter>\n", between="", quote=""),
    gap="\n\n",
)
GEMMA = Format(
    sign="<|tool_call>",
    marks=(CallMarks("<|tool_call>", "<tool_call|>"),),
    head="call:NAME{",
    tail="}",
    pairs=Pairs("KEY:", "", between=",", quote=GEMMA_QUOTE, is_sorted=True),
    thinking=ThinkingMarks("<|channel>thought", "<channel|>", pad="\n"),
    turn_ends=("<|tool_response>",),
)
HARMONY = Format(
    sign="<|channel|>",
    marks=(
        CallMarks("<|channel|>commentary to=functions.", "<|call|>"),
        CallMarks("<|channel|>analysis to=functions.", "<|call|>"),
        *(CallMarks(f"<|channel|>{name} to=", "<|call|>") for name in ("commentary", "analysis", "final")),
        CallMarks("to=functions.", "<|call|>", leads=True),
    ),
    head="NAME <|constrain|>json<|message|>",
    tail="",
    thinking=ThinkingMarks("<|channel|>analysis<|message|>", "<|end|>", gap="<|start|>assistant"),
    framing=(
        "<|start|>assistant",
        "<|channel|>final<|message|>",
        "<|channel|>final <|constrain|>json<|message|>",
        "<|channel|>commentary<|message|>",
        "<|end|>",
        "<|return|>",
    ),
    header=("<|channel|>", "<|message|>"),
    answer_opening="<|channel|>final<|message|>",
    turn_ends=("<|call|>",),
)
LFM = Format(
    sign="<|tool_call_start|>",
    marks=(CallMarks("<|tool_call_start|>", "<|tool_call_end|>"),),
    head="[NAME(",
    tail=")]",
    pairs=Pairs("KEY=", "", between=", ", quote=None),
)
MISTRAL = Format(
    sign="[ARGS]",
    marks=(CallMarks("[TOOL_CALLS]", ""),),
    head="NAME[ARGS]",
    tail="",
    thinking=ThinkingMarks("[THINK]", "[/THINK]"),
)
OLD_MISTRAL = replace(MISTRAL, sign="[TOOL_CALLS]", head=f"[{ENVELOPE_HEAD}", tail="}]")
GRANITE = Format(
    sign="<|tool_call|>",
    marks=(CallMarks("<|tool_call|>", ""),),
    head=f"[{ENVELOPE_HEAD}",
    tail="}]",
    after_thinking=("<response>", "</response>"),
)
# An answer that is nothing but JSON.
BARE = CallMarks("", "", leads=True)
LLAMA = Format(
    sign="ipython",
    marks=(BARE, CallMarks("<|python_tag|>", "")),
    head='{"name": "NAME", "parameters": ',
    tail="}",
    gap="; ",
    turn_ends=("<|eom_id|>",),
)

# The first whose sign is found is the model's own.
FORMATS = (HARMONY, GEMMA, LFM, QWEN_XML, HERMES, MISTRAL, OLD_MISTRAL, GRANITE, LLAMA)


def format_of(template: str, added_tokens: Collection[str]) -> Format:
    """The template has the first word, since a fine-tune may be taught another format than its base model."""
    in_template = (one for one in FORMATS if one.sign in template)
    in_tokenizer = (one for one in FORMATS if one.sign in added_tokens)
    return next(in_template, None) or next(in_tokenizer, PLAIN)


def readable(model_format: Format) -> list[Format]:
    """Models stray into each other's formats, so all are read. But another's framing would swallow plain text."""
    return [model_format, *(other for other in FORMATS if not other.framing)]


def tags_in(*marks: str) -> Iterator[str]:
    for mark in marks:
        yield from TAG.findall(mark)
