"""Models that take an assumed time and replay scores recorded from a real pair.

The draft's scores depend on the text and the position alone. Every node at one depth gets those that the
real draft had there on the target's text, so nothing tells the speculator which of them is on that text.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from benchmarks.paper.recording import Scored
from saguaro.arrays import Floats, Ints
from saguaro.kv.batch import PAGES_AT, POSITION, TOKEN, Batch
from saguaro.kv.changes import Changes
from saguaro.launch.capacity import make_pool
from saguaro.ops.backend import Backend, Draws, Ranking
from saguaro.ops.cpu import CpuBackend
from saguaro.runtime.runner import Runner

POOL_TOKENS = 1 << 17


# The seconds of a pass, by its rows.
Pace = Callable[[int], float]


@dataclass(frozen=True)
class Latency:
    base_s: float
    row_s: float

    def __call__(self, rows: int) -> float:
        return self.base_s + rows * self.row_s


# Assumed: about the paper's Llama-3.1-70B on four H100s, and its 1B draft on one.
VERIFY, DRAFT_STEP = Latency(0.018, 0.00003), Latency(0.0027, 0.000003)


def wait_until(done_s: float) -> None:
    """A sleep would overshoot."""
    while time.perf_counter() < done_s:
        pass


class Replay:
    """The recording over a small vocabulary, since on a GPU the draw is part of the model's time.

    A text's prompt starts with its index, by which a stand-in knows it. Tokens that the text never
    holds cannot be right, and share a few spare ids.
    """

    def __init__(self, recorded: list[Scored]) -> None:
        spare = len(recorded) + len(recorded[0].tokens[0])
        used = [sorted({*one.text.prompt, *one.text.output}) for one in recorded]
        self.vocab, self.length = spare + max(map(len, used)), len(recorded[0].text.output)
        self.target, self.draft = np.full((2, len(recorded), self.length, self.vocab), -np.inf, np.float32)
        self.prompts, self.outputs = [], []
        for index, one in enumerate(recorded):
            ids = {token: spare + place for place, token in enumerate(used[index])}
            self.prompts.append([index, *(ids[token] for token in one.text.prompt)])
            self.outputs.append([ids[token] for token in one.text.output])
            self.target[index, range(self.length), self.outputs[-1]] = 0
            for place, (tokens, logits) in enumerate(zip(one.tokens, one.logits, strict=True)):
                self.draft[index, place, [ids.get(t, len(recorded) + rank) for rank, t in enumerate(tokens)]] = logits


class PacedBackend(CpuBackend):
    """Its draw returns when the pass's time is up, as a host waits for a GPU. It adds no noise: that is recorded."""

    owed_s = 0.0  # of the last pass

    def draw(self, logits: Floats, draws: Draws, count: int) -> Ranking:
        start_s = time.perf_counter()
        ranking = super().draw(logits, Draws.greedy(len(logits)), count)
        self.wait(start_s)
        return ranking

    def wait(self, start_s: float) -> None:
        done_s, self.owed_s = start_s + self.owed_s, 0.0
        wait_until(done_s)


class ReplayRunner(Runner):
    """Has no model, and knows which text each row belongs to."""

    def __init__(self, replay: Replay, backend: Backend) -> None:
        self.backend, self.vocab, self.max_positions = backend, replay.vocab, 8192
        self.pool = make_pool(POOL_TOKENS, None)
        self._length = replay.length
        self._starts = np.array([len(prompt) - 1 for prompt in replay.prompts])
        self._texts = np.zeros(self.pool.pages, np.int64)  # by first page

    def outputs_of(self, batch: Batch) -> tuple[Ints, Ints]:
        """The text and the position of each row that wants logits."""
        rows = batch.rows
        first_pages = batch.pages[rows[:, PAGES_AT]]
        is_first = rows[:, POSITION] == 0
        self._texts[first_pages[is_first]] = rows[is_first, TOKEN] % len(self._starts)
        return self._texts[first_pages[batch.outputs]], rows[batch.outputs, POSITION].astype(np.int64)

    def places(self, texts: Ints, positions: Ints) -> Ints:
        """Which token of its text's output follows each position."""
        places: Ints = (positions - self._starts[texts]).clip(0, self._length - 1)
        return places

    def places_in_recording(self, batch: Batch) -> Ints:
        """[outputs, 1]: the same, counted through all texts."""
        texts, positions = self.outputs_of(batch)
        return (texts * self._length + self.places(texts, positions))[:, None]

    def apply(self, changes: Changes) -> None:
        pass


class PacedRunner(ReplayRunner):
    """Looking the scores up and drawing count as the model's time. Whatever the engine does between them does not."""

    backend: PacedBackend

    def __init__(self, replay: Replay, logits: Floats, latency: Pace) -> None:
        super().__init__(replay, PacedBackend())
        self._logits = logits
        self._latency = latency

    def run(self, batch: Batch) -> Floats:
        start_s = time.perf_counter()
        logits = self.scores_after(*self.outputs_of(batch))
        self.owe(self._latency(len(batch.rows)), start_s, waits_now=not len(logits))
        return logits

    def scores_after(self, texts: Ints, positions: Ints) -> Floats:
        return self._logits[texts, self.places(texts, positions)]

    def owe(self, pass_s: float, start_s: float, waits_now: bool = False) -> None:
        """The draw waits for the rest of the pass's time. A pass that nothing is drawn from has to wait itself."""
        self.backend.owed_s = pass_s - (time.perf_counter() - start_s)
        if waits_now:
            self.backend.wait(time.perf_counter())
