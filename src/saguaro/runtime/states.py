"""The target's hidden states, kept for a drafter that reads them.

They lie by slot, beside the keys and values, and follow those through commits and the prefix cache. So a
speculator can be told any verified position's state at any time: after a prefix hit, a pause or its own restart.
"""

from collections.abc import Sequence

import numpy as np

from saguaro.arrays import Floats
from saguaro.kv.batch import SLOT, Batch
from saguaro.models.aux_states import HALF_BYTES, AuxLayers, Halves, to_halves
from saguaro.ops.cpu_memory import zeros


class KeptStates:
    def __init__(self, aux_layers: AuxLayers, hidden: int, slots: int) -> None:
        self.aux_layers = aux_layers
        self.row_bytes = aux_layers.width(hidden) * HALF_BYTES
        self._by_slot: Halves = zeros(slots * self.row_bytes).view(np.uint16).reshape(slots, -1)

    def write(self, batch: Batch, emitted: Floats) -> None:
        rows = batch.rows[batch.outputs] if self.aux_layers.reads_cache else batch.rows
        self._by_slot[rows[:, SLOT]] = to_halves(emitted[: len(rows)])

    def move(self, moves: Sequence[tuple[int, int]]) -> None:
        for source, destination in moves:
            self._by_slot[destination] = self._by_slot[source]

    def read(self, slots: Sequence[int]) -> Halves:
        return self._by_slot[list(slots)]
