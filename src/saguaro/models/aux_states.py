"""What a drafter needs of the target beside its tokens."""

import msgspec

# Of each number of a state, as it is kept and sent; see ops/state_arrays.py.
HALF_BYTES = 2


class AuxLayers(msgspec.Struct, frozen=True):
    """The residual streams that enter these layers, side by side.

    The number after the last layer stands for the output of the final norm, as in transformers' `hidden_states`.
    """

    layers: tuple[int, ...] = ()
    # Such a drafter finds the earlier positions in the target's own cache, so it gets only the rows that want logits.
    reads_cache: bool = False

    def __bool__(self) -> bool:
        return bool(self.layers)

    def width(self, hidden: int) -> int:
        return len(self.layers) * hidden


NO_AUX_LAYERS = AuxLayers()
