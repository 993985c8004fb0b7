"""One scale may serve a tensor, a channel, a group of a channel's inputs, or a block of both. All become groups."""

import math
from typing import Any, NamedTuple

from numpy.typing import NDArray

from saguaro.arrays import Ints
from saguaro.checkpoints.entries import Entry
from saguaro.checkpoints.quantized.module import Module


class ScaleGrid(NamedTuple):
    outputs: int  # of one matrix in a stack
    block_outputs: int  # that share a scale
    group_size: int
    groups: int  # in a channel

    @staticmethod
    def of(module: Module, scales: Entry, shape: tuple[int, ...], declared_size: int) -> "ScaleGrid":
        *stack, outputs, inputs = shape
        own_shape = scales.shape[len(stack) :]
        if len(own_shape) > 2:  # ModelOpt adds dimensions of size one
            own_shape = own_shape[::2]
        module.require(list(scales.shape[: len(stack)]) == stack and len(own_shape) <= 2)
        bands, groups = (*own_shape, 1, 1)[:2]
        module.require(math.prod(scales.shape) == math.prod(stack) * bands * groups)
        group_size = module.group_size(inputs, groups, declared_size)
        # A block is as high as it is wide, unless that does not fit.
        heights = (1, outputs, declared_size, group_size, outputs // bands)
        fitting = [height for height in heights if height and math.ceil(outputs / height) == bands]
        module.require(bool(fitting))
        return ScaleGrid(outputs, fitting[0], group_size, groups)

    def pick(self, stored: NDArray[Any], rows: Ints) -> NDArray[Any]:
        """[rows, groups], from all the scales, or from anything of their shape."""
        bands = math.ceil(self.outputs / self.block_outputs)
        picked: NDArray[Any] = stored.reshape(-1, bands, self.groups)[
            rows // self.outputs, rows % self.outputs // self.block_outputs
        ]
        return picked
