"""Stand-ins for a head that steps and for one that drafts blocks, under the engine's own drafters for those.

They replay the small sibling's recorded scores, so in turns all three guess equally well. The target's states are
as wide as a 70B model's, and really travel. Their first number names the text.
"""

import os
import time
from types import SimpleNamespace

import numpy as np

from benchmarks.stand_in import Latency, PacedBackend, PacedRunner, Replay
from saguaro.arrays import Floats, Ints
from saguaro.drafters.drafter import NodeDrafter
from saguaro.drafters.forest import Forest
from saguaro.kv.batch import PAGES_AT, POSITION, Batch, Block
from saguaro.models.taps import Taps
from saguaro.ops.backend import Draws, Ranking
from saguaro.ops.noise import derive, uniform
from saguaro.runtime.states import KeptStates
from saguaro.sampling.coupling import Guesses

LATE_SHARE_VARIABLE = "PACED_LATE_SHARE"

# Assumed, for one H100 beside Llama-3.1-70B: EAGLE-3's one layer, and DFlash's five with a block of 16.
WIDTH, BLOCK_SIZE = 8192, 16
HEAD_TAPS, HEAD_STEP = Taps((2, 40, 77)), Latency(0.001, 0.000003)
BLOCK_TAPS, BLOCK_PASS, CONTEXT_PASS = Taps((2, 21, 40, 59, 78)), Latency(0.004, 0.00001), Latency(0.0004, 0.000002)


class TappedTarget(PacedRunner):
    def __init__(self, replay: Replay, latency: Latency, taps: Taps) -> None:
        super().__init__(replay, replay.target, latency, PacedBackend())
        self.kept_states = KeptStates(taps, WIDTH, self.pool.pages * self.pool.page_size)

    def run(self, batch: Batch) -> np.ndarray:
        """Making the states is the model's time. Keeping them is the engine's, so that is added to it."""
        logits, start_s = super().run(batch), time.perf_counter()
        states = np.zeros((len(batch.rows), self.kept_states.taps.width(WIDTH)), np.float32)
        states[:, 0] = self._texts[batch.pages[batch.rows[:, PAGES_AT]]]
        self.backend.owed_s = max(0.0, self.backend.owed_s - (time.perf_counter() - start_s))
        self.kept_states.write(batch, states)
        return logits


class PacedHead(PacedRunner):
    def __init__(self, replay: Replay) -> None:
        super().__init__(replay, replay.draft, HEAD_STEP, PacedBackend())
        self.head = SimpleNamespace(taps=HEAD_TAPS, tapped_width=HEAD_TAPS.width(WIDTH), state_width=1)

    def own_states(self, tapped: Floats) -> Floats:
        return tapped[:, :1]

    def step(self, batch: Batch) -> tuple[np.ndarray, Floats]:
        start_s, states = time.perf_counter(), batch.states[batch.outputs]
        # A head's row lies one position before its token.
        logits = self.scores_after(states[:, 0].astype(np.int64), batch.rows[batch.outputs, POSITION] + 1)
        self.owe(self._latency(len(batch.rows)), start_s, waits_now=not len(logits))
        return logits, states

    def run(self, batch: Batch) -> np.ndarray:
        return self.step(batch)[0]


class PacedBlocks(PacedRunner):
    def __init__(self, replay: Replay) -> None:
        super().__init__(replay, replay.draft, BLOCK_PASS, PacedBackend())
        width = BLOCK_TAPS.width(WIDTH)
        self.head = SimpleNamespace(taps=BLOCK_TAPS, tapped_width=width, block_size=BLOCK_SIZE, mask_token=0)

    def run(self, batch: Batch) -> None:
        start_s = time.perf_counter()
        self._texts[batch.pages[batch.rows[:, PAGES_AT]]] = batch.states[:, 0]
        self.owe(CONTEXT_PASS(len(batch.rows)), start_s, waits_now=True)

    def draft(self, blocks: list[Block]) -> tuple[Ranking, None]:
        start_s = time.perf_counter()
        texts = np.repeat([self._texts[block.pages[0]] for block in blocks], [block.outputs for block in blocks])
        ends = [block.start + BLOCK_SIZE for block in blocks]
        positions = np.concatenate(
            [np.arange(end - block.outputs, end) for end, block in zip(ends, blocks, strict=True)]
        )
        logits = self.scores_after(texts, positions - 1)
        self.owe(self._latency(len(blocks) * BLOCK_SIZE), start_s)
        return self.backend.draw(logits, Draws.greedy(len(logits)), 16), None


class LosesWhenLate(NodeDrafter):
    """In a cached branch, it demotes its first choice at a share of the positions."""

    def guess(self, forest: Forest, nodes: Ints, proposing: bool) -> Guesses:
        guesses, kept = super().guess(forest, nodes, proposing), float(os.environ[LATE_SHARE_VARIABLE])
        lengths = np.array([len(sequence.tokens) for sequence in forest.sequences])
        positions = lengths[forest.nodes.owner[nodes]] + forest.nodes.depth[nodes]
        spoilt = [position for position in np.unique(positions).tolist() if uniform(derive(0, position)) > kept]
        rows = (forest.nodes.weight[nodes] > 0) & np.isin(positions, spoilt)
        guesses.tokens[rows, :3] = guesses.tokens[rows][:, [1, 2, 0]]
        return guesses
