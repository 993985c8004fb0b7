"""A reply is a row of blocks: reasoning, answer text and tool calls. Events tell how the blocks grow."""

import itertools
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from saguaro.json_types import JsonObject

Kind = Literal["reasoning", "text", "call"]


@dataclass(eq=False)
class Block:
    kind: Kind
    index: int  # among the reply's blocks
    name: str = ""  # of the tool that is called
    is_broken: bool = False  # a call that was cut short or malformed; the next block has its text, less the marks
    key: str = field(default_factory=lambda: secrets.token_hex(12))
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, its arguments in JSON."""
        return "".join(self.pieces)

    @property
    def call_id(self) -> str:
        return f"call_{self.key}"

    @property
    def is_whole_call(self) -> bool:
        return self.kind == "call" and not self.is_broken


class Event(NamedTuple):
    """Blocks do not overlap: each is opened, grows, and is closed before the next."""

    step: Literal["open", "grow", "close"]
    block: Block
    text: str = ""  # by which it grew


class BlockWriter:
    """Collects a reply's blocks, and the events that have not been passed on yet."""

    def __init__(self) -> None:
        self.all: list[Block] = []
        self.current: Block | None = None
        self._events: list[Event] = []

    def write(self, kind: Kind, text: str, name: str = "") -> None:
        if not text:
            return
        if self.current is None or self.current.kind != kind:
            self.close()
            self.current = Block(kind, len(self.all), name)
            self.all.append(self.current)
            self._events.append(Event("open", self.current))
        self.current.pieces.append(text)
        self._events.append(Event("grow", self.current, text))

    def close(self) -> None:
        if self.current is not None:
            self._events.append(Event("close", self.current))
            self.current = None

    def take_events(self) -> list[Event]:
        events = self._events
        self._events = []
        runs = itertools.groupby(events, lambda event: (event.step, event.block))
        return [Event(step, block, "".join(event.text for event in run)) for (step, block), run in runs]


def joined(blocks: Iterable[Block], kind: Kind) -> str:
    return "".join(block.text for block in blocks if block.kind == kind)


def as_tool_call(block: Block) -> JsonObject:
    return {"id": block.call_id, "type": "function", "function": {"name": block.name, "arguments": block.text}}


def as_message(blocks: list[Block]) -> JsonObject:
    """In OpenAI's shape, ready to be added to the conversation."""
    message: JsonObject = {"role": "assistant", "content": joined(blocks, "text")}
    if reasoning := joined(blocks, "reasoning"):
        message["reasoning"] = reasoning
    if calls := [as_tool_call(block) for block in blocks if block.is_whole_call]:
        message["tool_calls"] = calls
    return message
