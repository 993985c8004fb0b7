"""Stand-ins for a head that steps and for one that drafts blocks, under the engine's own drafters for those.

They replay the small sibling's recorded scores, so in turns all three guess equally well. The target's states are
as wide as a 70B model's, and really travel. Their first number names the text.
"""

import os
import time
from types import SimpleNamespace

import numpy as np

from benchmarks.paper.stand_in import Latency, PacedRunner, Replay
from saguaro.arrays import Floats, Ints
from saguaro.kv.batch import PAGES_AT, POSITION, Batch, MaskedBlock
from saguaro.models.aux_states import AuxLayers
from saguaro.ops.backend import Draws, Ranking
from saguaro.ops.noise import derive, uniform
from saguaro.runtime.states import KeptStates
from saguaro.sampling.coupling import Candidates
from saguaro.speculation.drafter import NodeDrafter
from saguaro.speculation.trees import DraftTrees

LATE_SHARE_VARIABLE = "PACED_LATE_SHARE"

# Assumed, for one H100 beside Llama-3.1-70B: EAGLE-3's one layer, and DFlash's five with a block of 16.
WIDTH, BLOCK_SIZE = 8192, 16
HEAD_AUX_LAYERS, HEAD_STEP = AuxLayers((2, 40, 77)), Latency(0.001, 0.000003)
BLOCK_AUX_LAYERS, BLOCK_PASS, CONTEXT_PASS = (
    AuxLayers((2, 21, 40, 59, 78)),
    Latency(0.004, 0.00001),
    Latency(0.0004, 0.000002),
)


class TargetWithStates(PacedRunner):
    kept_states: KeptStates

    def __init__(self, replay: Replay, latency: Latency, aux_layers: AuxLayers) -> None:
        super().__init__(replay, replay.target, latency)
        slots = self.pool.pages * self.pool.page_size
        self.kept_states = KeptStates(self.backend.state_arrays, aux_layers, WIDTH, slots)

    def run(self, batch: Batch) -> Floats:
        """Making the states is the model's time. Keeping them is the engine's, so that is added to it."""
        logits, start_s = super().run(batch), time.perf_counter()
        states = np.zeros((len(batch.rows), self.kept_states.aux_layers.width(WIDTH)), np.float32)
        states[:, 0] = self._texts[batch.pages[batch.rows[:, PAGES_AT]]]
        self.backend.owed_s = max(0.0, self.backend.owed_s - (time.perf_counter() - start_s))
        self.kept_states.write(batch, states)
        return logits


class PacedHead(PacedRunner):
    def __init__(self, replay: Replay) -> None:
        super().__init__(replay, replay.draft, HEAD_STEP)
        self.head = SimpleNamespace(aux_layers=HEAD_AUX_LAYERS, aux_width=HEAD_AUX_LAYERS.width(WIDTH), state_width=1)

    def own_states(self, aux_states: Floats) -> Floats:
        return aux_states[:, :1]

    def step(self, batch: Batch) -> tuple[Floats, Floats]:
        assert batch.states is not None
        start_s, states = time.perf_counter(), batch.states[batch.outputs]
        # A head's row lies one position before its token.
        logits = self.scores_after(states[:, 0].astype(np.int64), batch.rows[batch.outputs, POSITION] + 1)
        self.owe(self._latency(len(batch.rows)), start_s, waits_now=not len(logits))
        return logits, states

    def run(self, batch: Batch) -> Floats:
        return self.step(batch)[0]


class PacedBlocks(PacedRunner):
    def __init__(self, replay: Replay) -> None:
        super().__init__(replay, replay.draft, BLOCK_PASS)
        width = BLOCK_AUX_LAYERS.width(WIDTH)
        self.head = SimpleNamespace(aux_layers=BLOCK_AUX_LAYERS, aux_width=width, block_size=BLOCK_SIZE, mask_token=0)

    def run(self, batch: Batch) -> Floats:
        """Reads the target's states, which gives no logits."""
        assert batch.states is not None
        start_s = time.perf_counter()
        self._texts[batch.pages[batch.rows[:, PAGES_AT]]] = batch.states[:, 0]
        self.owe(CONTEXT_PASS(len(batch.rows)), start_s, waits_now=True)
        return np.empty((0, self.vocab), np.float32)

    def draft(self, blocks: list[MaskedBlock]) -> tuple[Ranking, None]:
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

    def candidates_after(self, trees: DraftTrees, nodes: Ints, proposing: bool) -> Candidates:
        candidates, kept = super().candidates_after(trees, nodes, proposing), float(os.environ[LATE_SHARE_VARIABLE])
        lengths = np.array([len(sequence.tokens) for sequence in trees.sequences])
        positions = lengths[trees.nodes.seq_index[nodes]] + trees.nodes.depth[nodes]
        spoilt = [position for position in np.unique(positions).tolist() if uniform(derive(0, position)) > kept]
        rows = (trees.nodes.weight[nodes] > 0) & np.isin(positions, spoilt)
        candidates.tokens[rows, :3] = candidates.tokens[rows][:, [1, 2, 0]]
        return candidates
