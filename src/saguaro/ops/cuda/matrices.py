"""How weights lie on a GPU.

16-bit and float32 weights lie as in a checkpoint, [outputs, inputs]. Quantised ones are cut into *slabs* of 128
inputs, and all channels of a slab lie together, so that a tile reads one stretch of memory in each step.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from saguaro.ops.blocks import FP4_LEVELS, SLAB, QuantizedBlocks

# A 16-bit word holds this many codes of 4 bits.
PLACES = 4
# What is added to a signed value of 4 bits to make it a code. With offsets, the values are not signed.
ZERO_POINT = 8


@dataclass(frozen=True)
class Form:
    """How a matrix is encoded, as a constant of a kernel."""

    bits: int = 0  # of a code; 0 if the weights are floats
    block: int = 0  # the inputs that share a scale
    is_float: bool = False  # a code is an FP8 number, or an FP4 number that counts double


class Arrays(NamedTuple):
    # Floats; or int8 or FP8 codes, [slabs, outputs, 128]; or words of 4-bit codes, [slabs, outputs, 32].
    # A word's codes belong to one block: the n-th comes from the block's n-th quarter.
    weights: Tensor
    scales: Tensor | None  # [slabs, outputs, blocks of a slab]; int8 holds the bits of FP8
    offsets: Tensor | None  # or in int8 the zero points, which are taken off a code before it is scaled
    channel_scales: Tensor | None  # float32
    bias: Tensor | None  # float32


@dataclass(frozen=True)
class CudaMatrix:
    arrays: Arrays
    form: Form
    outputs: int
    inputs: int  # that are stored
    order: Tensor | None = None  # the input that each stored weight multiplies, or -1 for none

    @staticmethod
    def of(weight: Tensor | QuantizedBlocks, bias: Tensor | None, device: torch.device) -> "CudaMatrix":
        outputs, inputs = weight.shape
        if not isinstance(weight, QuantizedBlocks):
            arrays = Arrays(weight.to(device, copy=True).contiguous(), None, None, None, bias)
            return CudaMatrix(arrays, Form(), outputs, inputs)

        encoding = weight.encoding.widened
        form = Form(encoding.bits, encoding.block, encoding.is_float or encoding.levels == FP4_LEVELS)
        stored = weight.stored_inputs
        repeats = weight.encoding.block // form.block

        def by_block(numbers: NDArray[Any], dtype: torch.dtype) -> Tensor:
            own = numbers.reshape(outputs, -1).repeat(repeats, 1)[:, : math.ceil(stored / form.block)]
            return _in_slabs(torch.from_numpy(own).to(device, dtype), SLAB // form.block)

        # Four-bit codes are signed around ZERO_POINT, unless offsets or zero points place them.
        is_raw = form.is_float or (form.bits == 4 and encoding.has_zero_points)
        values = weight.codes.view(np.int8) if is_raw else weight.values()
        codes = _in_slabs(torch.from_numpy(values).to(device).flatten(1)[:, :stored], SLAB)
        if form.bits == 4:
            codes = _packed(codes + (0 if is_raw or encoding.has_offset else ZERO_POINT), form.block)

        if encoding.number == "float8":
            scales, offsets = by_block(weight.scales.view(np.int8), torch.int8), None
        else:
            scales, *others = (by_block(own, getattr(torch, encoding.number)) for own in weight.block_scales())
            offsets = others[0] if others else None
        if weight.zero_points is not None:
            offsets = by_block(weight.zero_points.astype(np.int16) - (0 if is_raw else encoding.zero_point), torch.int8)
        channel_scales, order = (
            None if own is None else torch.tensor(own, device=device) for own in (weight.channel_scales, weight.order)
        )
        return CudaMatrix(Arrays(codes, scales, offsets, channel_scales, bias), form, outputs, stored, order)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays if array is not None)

    def input_dtype(self, usual: torch.dtype) -> torch.dtype:
        """What its input is rounded to. Quantised weights are widened to the type that is usual in the pass."""
        return usual if self.form.bits else self.arrays.weights.dtype

    def channels(self, index: Tensor) -> Tensor:
        """The stored weights of some outputs, in float32. This defines the layout in plain torch."""
        weights, scales, offsets, channel_scales, _ = self.arrays
        if scales is None:
            return weights[index].float()
        values = weights[:, index].unflatten(2, (scales.shape[2], -1))
        if self.form.bits == 4:
            values = torch.cat([values >> 4 * place & 15 for place in range(PLACES)], 3)
        if self.form.is_float:
            values = _as_float(values, self.form.bits)
        elif offsets is None:
            values = values - (ZERO_POINT if self.form.bits == 4 else 0)
        elif offsets.dtype == torch.int8:
            values = values.float() - offsets[:, index, :, None]
        own_scales = scales[:, index, :, None]
        widened = values * (_as_float(own_scales, 8) if scales.dtype == torch.int8 else own_scales.float())
        if offsets is not None and offsets.is_floating_point():
            widened += offsets[:, index, :, None].float()
        by_output: Tensor = widened.transpose(0, 1).flatten(1)[:, : self.inputs]
        return by_output if channel_scales is None else by_output * channel_scales[index, None]

    def in_stored_order(self, x: Tensor) -> Tensor:
        return x if self.order is None else reordered(x, self.order.expand(len(x), -1))


def reordered(x: Tensor, orders: Tensor) -> Tensor:
    """Each row's inputs in its own order."""
    return x.gather(1, orders.clamp(min=0)).masked_fill(orders < 0, 0)


def _as_float(codes: Tensor, bits: int) -> Tensor:
    """Moves a small float's sign and other bits to where a float16 has them, and makes up for its larger bias."""
    wide = codes.to(torch.int16)
    halves, factor = (wide << 7 & ~0x4000, 2**8) if bits == 8 else ((wide & 8) << 12 | (wide & 7) << 9, 2**15)
    return halves.view(torch.float16).float() * factor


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
