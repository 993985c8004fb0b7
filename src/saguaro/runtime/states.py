"""Hidden states that are kept by slot, in the back end's own arrays."""

from collections.abc import Sequence

from saguaro.kv.batch import SLOT, Batch, OwnArray
from saguaro.models.aux_states import HALF_BYTES, AuxLayers
from saguaro.ops.state_arrays import Rows, StateArrays, StateBytes


class KeptStates:
    """The target's, for a drafter that reads them.

    They lie beside the keys and values, and follow those through commits and the prefix cache. So a speculator can
    be told any verified position's state at any time: after a prefix hit, a pause or its own restart.
    """

    def __init__(self, arrays: StateArrays, aux_layers: AuxLayers, hidden: int, slots: int) -> None:
        self.aux_layers = aux_layers
        self.row_bytes = aux_layers.width(hidden) * HALF_BYTES
        self._arrays = arrays
        self._by_slot = arrays.zero_halves(slots, aux_layers.width(hidden))

    def write(self, batch: Batch, emitted: OwnArray) -> None:
        rows = batch.rows[batch.outputs] if self.aux_layers.reads_cache else batch.rows
        self._arrays.put(self._by_slot, rows[:, SLOT], self._arrays.to_halves(emitted[: len(rows)]))

    def move(self, moves: Sequence[tuple[int, int]]) -> None:
        """No slot is a source after it has been a destination."""
        if moves:
            sources, destinations = zip(*moves, strict=True)
            self._arrays.put(self._by_slot, destinations, self._arrays.take(self._by_slot, sources))

    def read(self, groups: Sequence[Sequence[int]]) -> Sequence[StateBytes]:
        """The halves in each group of slots."""
        return self._arrays.to_bytes(self._by_slot, groups)

    def restore(self, slots: Sequence[int], halves: StateBytes) -> None:
        self._arrays.put(self._by_slot, slots, self._arrays.from_bytes(halves, self._by_slot.shape[1]))


class HeadOutputs:
    """A head's own, by the slot of the node that gave them. The slot -1 finds one that means nothing."""

    def __init__(self, arrays: StateArrays, width: int) -> None:
        self._arrays = arrays
        self._by_slot = arrays.zeros(1, width)

    def cover(self, slots: int) -> None:
        """Makes room for that many."""
        rows, width = self._by_slot.shape
        if slots > rows:
            self._by_slot = self._arrays.join([self._by_slot, self._arrays.zeros(slots - rows, width)])

    def write(self, slots: Rows, states: OwnArray) -> None:
        self._arrays.put(self._by_slot, slots, states)

    def read(self, slots: Rows) -> OwnArray:
        return self._arrays.take(self._by_slot, slots)
