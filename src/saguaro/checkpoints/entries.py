"""A tensor as it lies in a file, in either format."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from saguaro.arrays import Ints
from saguaro.checkpoints.number_types import NumberType
from saguaro.ops.blocks import AnyTensor, QuantizedBlocks

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Entry:
    path: Path
    shape: tuple[int, ...]  # outermost first, as in torch
    type: NumberType
    start: int  # in the file

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape) // self.type.weights * self.type.size

    def read(self, rows: Ints, width: int) -> AnyTensor:
        """Some rows, when all of it is seen as rows of `width` numbers."""
        import torch

        raw = self.raw(rows, width)
        if self.type.is_quantized:
            return self.type.blocks(raw)
        return torch.from_numpy(raw).view(getattr(torch, self.type.dtype))

    def raw(self, rows: Ints, width: int) -> NDArray[np.uint8]:
        """The bytes of those rows."""
        return self.byte_rows(rows, width // self.type.weights * self.type.size)

    def byte_rows(self, rows: Ints, row_bytes: int) -> NDArray[np.uint8]:
        """Read rather than mapped, so that the file does not count as memory in use."""
        first = int(rows.min())
        count = int(rows.max()) - first + 1
        offset = self.start + first * row_bytes
        run = np.fromfile(self.path, np.uint8, count * row_bytes, offset=offset).reshape(count, -1)
        is_whole_run = np.array_equal(rows, np.arange(first, first + count))
        return run if is_whole_run else run[rows - first]


def whole_tensor(entry: Entry) -> "Tensor":
    """In its own shape and type, or as float32 if it is quantised."""
    import torch

    width = entry.shape[-1] if entry.shape else 1
    values = entry.read(np.arange(math.prod(entry.shape) // width), width)
    return (torch.from_numpy(values.dequantize()) if isinstance(values, QuantizedBlocks) else values).reshape(
        entry.shape
    )
