"""How weights lie on a GPU.

16-bit and float32 weights lie as in a checkpoint, [outputs, inputs]. Quantised ones are cut into *slabs* of 128
inputs, and all channels of a slab lie together, so that a tile reads one stretch of memory in each step.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from saguaro.ops.blocks import QuantizedBlocks

SLAB = 128
# A 16-bit word holds this many codes of 4 bits.
PLACES = 4
# What is added to a signed value of 4 bits to make it a code. With offsets, the values are not signed.
ZERO_POINT = 8


@dataclass(frozen=True)
class Form:
    """How a matrix is encoded, as a constant of a kernel."""

    bits: int = 0  # of a code; 0 if the weights are floats
    block: int = 0  # the inputs that share a scale


class Arrays(NamedTuple):
    # Floats; or int8 codes, [slabs, outputs, 128]; or words of 4-bit codes, [slabs, outputs, 32].
    # A word's codes belong to one block: the n-th comes from the block's n-th quarter.
    weights: Tensor
    scales: Tensor | None  # [slabs, outputs, blocks of a slab]
    offsets: Tensor | None
    bias: Tensor | None  # float32


@dataclass(frozen=True)
class CudaMatrix:
    arrays: Arrays
    form: Form
    outputs: int
    inputs: int

    @staticmethod
    def of(weight: Tensor | QuantizedBlocks, bias: Tensor | None, device: torch.device) -> "CudaMatrix":
        outputs, inputs = weight.shape
        if not isinstance(weight, QuantizedBlocks):
            arrays = Arrays(weight.to(device, copy=True).contiguous(), None, None, bias)
            return CudaMatrix(arrays, Form(), outputs, inputs)

        encoding = weight.encoding.widened
        codes = _in_slabs(torch.from_numpy(weight.values()).to(device).flatten(1), SLAB)
        if encoding.bits == 4:
            codes = _packed(codes + (0 if encoding.has_offset else ZERO_POINT), encoding.block)
        number = getattr(torch, encoding.number)
        scales, *offsets = (
            _in_slabs(torch.from_numpy(numbers).to(device, number), SLAB // encoding.block)
            for numbers in weight.block_scales()
        )
        arrays = Arrays(codes, scales, offsets[0] if offsets else None, bias)
        return CudaMatrix(arrays, Form(encoding.bits, encoding.block), outputs, inputs)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays if array is not None)

    def input_dtype(self, usual: torch.dtype) -> torch.dtype:
        """What its input is rounded to. Quantised weights are widened to the type that is usual in the pass."""
        return usual if self.form.bits else self.arrays.weights.dtype

    def channels(self, index: Tensor) -> Tensor:
        """The weights of some outputs, in float32. This defines the layout in plain torch."""
        weights, scales, offsets, _ = self.arrays
        if scales is None:
            return weights[index].float()
        values = weights[:, index].unflatten(2, (scales.shape[2], -1))
        if self.form.bits == 4:
            values = torch.cat([values >> 4 * place & 15 for place in range(PLACES)], 3)
            values -= ZERO_POINT if offsets is None else 0
        widened = values * scales[:, index, :, None].float()
        if offsets is not None:
            widened += offsets[:, index, :, None].float()
        by_output: Tensor = widened.transpose(0, 1).flatten(1)
        return by_output[:, : self.inputs]


def _in_slabs(rows: Tensor, width: int) -> Tensor:
    """From [outputs, any] to [slabs, outputs, width], padded with zeros."""
    padded = pad(rows, (0, -rows.shape[1] % width))
    return padded.view(len(rows), -1, width).transpose(0, 1).contiguous()


def _packed(codes: Tensor, block: int) -> Tensor:
    quarters = codes.unflatten(2, (-1, PLACES, block // PLACES))
    words = torch.zeros_like(quarters[:, :, :, 0], dtype=torch.int16)
    for place in range(PLACES):
        words |= quarters[:, :, :, place].to(torch.int16) << 4 * place
    return words.flatten(2)
