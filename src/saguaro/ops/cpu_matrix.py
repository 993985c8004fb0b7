"""A matrix in the layout of the CPU kernels, wherever its bytes lie."""

from typing import NamedTuple

from saguaro.arrays import Bytes, Floats
from saguaro.ops import _native
from saguaro.ops.blocks import Encoding


class Packed(NamedTuple):
    encoding: Encoding
    outputs: int
    inputs: int
    panels: Bytes  # [panel, byte]; see ops/cpu_layout.py
    bias: Floats | None  # padded like the panels

    def native(self) -> _native.Matrix:
        """The kernels' handle to the matrix. It points into the arrays, and keeps them alive."""
        own = self.encoding
        kind = (_native.Number[own.number], own.bits, own.block, own.has_offset, own.level_bits, own.factor_bits)
        levels = [level + own.zero_point for level in own.levels]
        factors = (own.factor_step, own.factor_first)
        return _native.Matrix(self.panels, self.bias, kind, self.outputs, self.inputs, levels, *factors)
