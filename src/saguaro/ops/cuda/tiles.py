"""The tiles of products. A tile decides which program computes an output, and never the order of its sum."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from saguaro.ops.cuda.arithmetic import Curve
from saguaro.ops.cuda.matrices import CudaMatrix, Form

# A pass uses the tile that was chosen for the first of these row counts that holds it, or else for the last.
ROW_CLASSES = (16, 64, 512)


@dataclass(frozen=True)
class Tile:
    rows: int
    channels: int
    inputs: int  # in each step
    warps: int
    stages: int  # the steps that are fetched at once

    def __str__(self) -> str:
        return f"{self.rows}x{self.channels}x{self.inputs}, {self.warps} warps, {self.stages} stages"


class Shape(NamedTuple):
    """All that decides a product's speed, but for its rows."""

    outputs: int
    inputs: int
    form: Form
    dtype: torch.dtype  # of its input
    curve: Curve | None  # of a gate that it applies
    array_types: tuple[torch.dtype | None, ...]

    @staticmethod
    def of(matrix: CudaMatrix, dtype: torch.dtype, curve: Curve | None) -> "Shape":
        array_types = tuple(None if array is None else array.dtype for array in matrix.arrays)
        return Shape(matrix.outputs, matrix.inputs, matrix.form, dtype, curve, array_types)


# By row class, the likeliest winner first. Few rows want narrow tiles, to give every multiprocessor some, and long
# steps, to keep the memory busy. Many rows want large tiles, which fetch each weight less often.
_FOR_16_BITS = (
    (Tile(16, 64, 128, 4, 4), Tile(16, 32, 256, 4, 4), Tile(16, 64, 64, 4, 6), Tile(16, 16, 256, 2, 5)),
    (Tile(64, 64, 128, 4, 3), Tile(32, 64, 128, 4, 4), Tile(32, 32, 256, 4, 3)),
    (Tile(128, 128, 64, 8, 3), Tile(128, 256, 64, 8, 4), Tile(64, 128, 64, 4, 4)),
)
_FOR_QUANTIZED = (
    (Tile(16, 64, 128, 4, 4), Tile(16, 32, 256, 2, 4), Tile(16, 64, 256, 4, 4), Tile(16, 16, 256, 1, 4)),
    (Tile(64, 64, 128, 4, 3), Tile(32, 64, 128, 4, 4)),
    (Tile(128, 128, 128, 8, 2), Tile(64, 128, 128, 8, 3)),
)
# Without tensor cores there is little to gain, and large tiles take long to compile.
_FOR_FLOAT32 = ((Tile(16, 64, 32, 4, 3),), (Tile(32, 64, 32, 8, 3),), (Tile(32, 64, 32, 8, 3),))
_QUANTIZED_IN_FLOAT32 = ((Tile(16, 32, 128, 4, 2),),) * len(ROW_CLASSES)


def candidates(shape: Shape, row_class: int) -> tuple[Tile, ...]:
    if shape.dtype == torch.float32:
        table: tuple[tuple[Tile, ...], ...] = _QUANTIZED_IN_FLOAT32 if shape.form.bits else _FOR_FLOAT32
    else:
        table = _FOR_QUANTIZED if shape.form.bits else _FOR_16_BITS
    return table[ROW_CLASSES.index(row_class)]


def reference_tile(shape: Shape) -> Tile:
    """It serves for any rows until another has been seen to give its bits on this card."""
    return candidates(shape, ROW_CLASSES[0])[0]


def shared_bytes(tile: Tile, shape: Shape) -> int:
    """About the shared memory that a tile takes."""
    weight_bits = shape.form.bits or 8 * shape.dtype.itemsize
    return tile.stages * tile.inputs * (tile.rows * shape.dtype.itemsize + tile.channels * weight_bits // 8)


@dataclass
class Tiling:
    """The products of one model, and the tiles that were chosen for them."""

    examples: dict[Shape, CudaMatrix] = field(default_factory=dict)
    chosen: dict[tuple[Shape, int], Tile] = field(default_factory=dict)  # by shape and row class

    def tile(self, shape: Shape, rows: int) -> Tile:
        row_class = next((most for most in ROW_CLASSES if rows <= most), ROW_CLASSES[-1])
        return self.chosen.get((shape, row_class)) or reference_tile(shape)
