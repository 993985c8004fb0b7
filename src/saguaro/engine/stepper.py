"""Adds sequences to the engine, steps it, and hands out what is new. The library and the server both run it so.

One thread uses it at a time. `Driver` has its callers take turns, and the server gives it a thread of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from saguaro.engine.loop import Engine
from saguaro.engine.sequence import Sequence
from saguaro.rounds import Round


@dataclass(frozen=True)
class Update:
    """What is new in one sequence. Another thread may read the sequence up to here, since that part is final."""

    index: int  # of the sequence, among those that were added together
    text: str
    text_start: int
    tokens: range  # of the output
    finished: bool
    round: Round | None = None  # the server adds it, for the page's timeline

    @classmethod
    def of(cls, sequence: Sequence, index: int, text_start: int = 0, token_start: int = 0) -> Self:
        """All that the sequence has from those places on."""
        text = sequence.transcript.text[text_start : sequence.transcript.settled]
        tokens = range(token_start, len(sequence.tokens) - len(sequence.prompt))
        return cls(index, text, text_start, tokens, sequence.finish_reason is not None)


@dataclass
class _Listener:
    on_update: Callable[[Update], None]
    streams: bool
    index: int
    characters: int = 0  # handed out so far
    tokens: int = 0


class Stepper:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._listeners: dict[Sequence, _Listener] = {}

    def add(self, sequences: list[Sequence], on_update: Callable[[Update], None], streams: bool) -> None:
        """A sequence has an update when it finishes. If it `streams`, it also has one whenever it gains tokens."""
        for index, sequence in enumerate(sequences):
            self._listeners[sequence] = _Listener(on_update, streams, index)
            self._engine.add(sequence)

    def abort(self, sequences: list[Sequence]) -> list[Sequence]:
        """Ends those that have not finished, without an update, and returns them."""
        unfinished = [sequence for sequence in sequences if self._listeners.pop(sequence, None)]
        for sequence in unfinished:
            self._engine.abort(sequence)
        return unfinished

    def step(self) -> None:
        for sequence in self._engine.step():
            listener = self._listeners[sequence]
            if sequence.finish_reason:
                del self._listeners[sequence]
            elif not listener.streams or len(sequence.tokens) == len(sequence.prompt) + listener.tokens:
                continue
            update = Update.of(sequence, listener.index, listener.characters, listener.tokens)
            listener.characters += len(update.text)
            listener.tokens = update.tokens.stop
            listener.on_update(update)
