"""All that the choice of one token depends on, apart from the logits."""

import enum
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from saguaro.ops.backend import Backend, Draw, Filter, Logits
from saguaro.ops.noise import derive
from saguaro.sampling.grammar import Grammars, Prefix


class Stream(enum.IntEnum):
    """Independent sources of randomness at one position."""

    TARGET = 0
    DRAFT = 1
    ACCEPTANCE = 2


class Rules(msgspec.Struct, frozen=True):
    """What holds for a whole sequence. The speculator gets a copy, so that it guesses by the same rules."""

    key: int = 0  # from the seed and the sample's index
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    end_ids: tuple[int, ...] = ()
    first_end: int = 0  # end_ids are banned before this position
    grammar: str | None = None  # in Lark's syntax

    @property
    def penalizes(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    @property
    def filters(self) -> bool:
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)


class SamplerState:
    """The state before the token at `position`. It never changes, so every branch can hold its own."""

    __slots__ = ("_counts", "_parsed", "position", "rules")

    def __init__(self, rules: Rules, position: int, counts: dict[int, int] | None, parsed: Prefix | None) -> None:
        self.rules = rules
        self.position = position
        self._counts = counts  # times generated, 0 for prompt tokens; None without penalties
        self._parsed = parsed  # the output so far; None without a grammar

    @staticmethod
    def start(rules: Rules, prompt: Sequence[int], grammars: Grammars | None = None) -> "SamplerState":
        parsed = grammars.start(rules.grammar) if grammars and rules.grammar is not None else None
        return SamplerState(rules, len(prompt), dict.fromkeys(prompt, 0) if rules.penalizes else None, parsed)

    def after(self, token: int) -> "SamplerState":
        counts = None if self._counts is None else {**self._counts, token: self._counts.get(token, 0) + 1}
        return SamplerState(self.rules, self.position + 1, counts, self._parsed and self._parsed.after(token))

    def rules_out(self, token: int) -> bool:
        return not (self._parsed is None or token in self.rules.end_ids or self._parsed.after(token).is_legal())

    def along(self, tokens: Iterable[int]) -> list["SamplerState"]:
        """This state, and the one after each token."""
        states = [self]
        for token in tokens:
            states.append(states[-1].after(token))
        return states

    def key(self, stream: Stream) -> int:
        return derive(self.rules.key, len(Stream) * self.position + stream)

    def adjust(self, backend: Backend, logits: Logits, row: int) -> None:
        """Applies bias, then penalties, then bans to one row, in place."""
        rules = self.rules
        if rules.logit_bias:
            tokens, bias, old = _gather(rules.logit_bias, logits, row)
            backend.put(logits, row, tokens, old + bias)
        if self._counts:
            tokens, counts, old = _gather(self._counts, logits, row)
            scaled = np.where(old > 0, old / rules.repetition_penalty, old * rules.repetition_penalty)
            backend.put(
                logits,
                row,
                tokens,
                scaled - rules.frequency_penalty * counts - rules.presence_penalty * np.sign(counts),
            )
        if self._parsed:
            backend.keep(logits, row, self._parsed.allowed(logits.shape[1], rules.end_ids))
        if self.position < rules.first_end:
            for token in rules.end_ids:
                if token < logits.shape[1]:
                    logits[row, token] = -math.inf


def _gather(amounts: Mapping[int, float], logits: Logits, row: int) -> tuple[NDArray[np.int64], Any, Any]:
    """The tokens, their amounts and their logits. A draft may lack the target's padding tokens."""
    tokens = np.fromiter(amounts, np.int64, len(amounts))
    known = tokens < logits.shape[1]
    own = np.fromiter(amounts.values(), np.float32, len(amounts))[known]
    return tokens[known], own, np.array(logits[row, tokens[known]].tolist(), np.float32)


def prepare(backend: Backend, logits: Logits, states: Sequence[SamplerState]) -> list[Draw]:
    """Adjusts the logits in place, and returns the draw that samples each row as the target does."""
    for row, state in enumerate(states):
        state.adjust(backend, logits, row)
    floors = [-math.inf] * len(states)
    filtered = [row for row, state in enumerate(states) if state.rules.filters]
    if filtered:
        rules = [states[row].rules for row in filtered]
        filters = [Filter(rule.temperature, rule.top_k, rule.top_p, rule.min_p) for rule in rules]
        for row, floor in zip(filtered, backend.cutoffs(rows_of(logits, filtered), filters), strict=True):
            floors[row] = floor
    return [
        Draw(state.rules.temperature, floor, state.key(Stream.TARGET) if state.rules.temperature else 0)
        for state, floor in zip(states, floors, strict=True)
    ]


def rows_of(logits: Logits, rows: list[int]) -> Logits:
    """The given rows; a view where they are consecutive."""
    start, end = rows[0], rows[0] + len(rows)
    if rows != list(range(start, end)):
        return logits[rows]
    return logits if len(rows) == len(logits) else logits[start:end]
