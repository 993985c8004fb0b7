"""What a drafter needs of the target beside its tokens, and the form in which hidden states are kept and sent."""

import msgspec
import numpy as np
from numpy.typing import NDArray

from saguaro.arrays import Floats

# The upper halves of float32 numbers, which is bfloat16. Heads are trained on that, and some states overflow float16.
Halves = NDArray[np.uint16]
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


def to_halves(states: Floats) -> Halves:
    rounded = states.view(np.uint32) + np.uint32(0x8000)
    return (rounded >> 16).astype(np.uint16)


def from_halves(halves: Halves) -> Floats:
    return (halves.astype(np.uint32) << 16).view(np.float32)
