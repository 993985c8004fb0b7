"""The weight-only product: integer weights are widened in registers, and activations keep their type."""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from saguaro.ops.blocks import QuantizedBlocks

# Narrow, so that even a draft's matrices give every multiprocessor a program.
BLOCK_N, BLOCK_K = 32, 128
# A small product also splits its inputs, until there are a few programs for each multiprocessor of a large GPU.
_PROGRAMS = 512
# Each split takes at least this many steps, so that writing its sums costs little beside them.
_MIN_STEPS = 2


@dataclass(frozen=True)
class QuantizedMatrix:
    codes: Tensor  # int8, [outputs, padded inputs]; at 4 bits half as wide, the even input in the low nibble
    scales: Tensor  # [outputs, blocks]
    offsets: Tensor | None
    bias: Tensor | None
    bits: int
    block: int
    inputs: int

    @staticmethod
    def of(weight: QuantizedBlocks, bias: Tensor | None, device: torch.device) -> "QuantizedMatrix":
        widened = weight.encoding.widened
        codes = torch.from_numpy(weight.values()).to(device).flatten(1)
        if widened.bits == 4:
            codes = codes[:, 0::2] & 15 | codes[:, 1::2] << 4
        dtype = getattr(torch, widened.number)
        scales, *offsets = (torch.from_numpy(own).to(device, dtype).contiguous() for own in weight.block_scales())
        offset = offsets[0] if offsets else None
        return QuantizedMatrix(codes.contiguous(), scales, offset, bias, widened.bits, widened.block, weight.inputs)

    def channels(self, index: Tensor) -> Tensor:
        """Some rows, in float32."""
        codes = self.codes[index]
        if self.bits == 4:
            codes = torch.stack([codes << 4 >> 4, codes >> 4], -1) & (-1 if self.offsets is None else 15)
        weights = codes.reshape(len(index), -1, self.block) * self.scales[index].float()[..., None]
        if self.offsets is not None:
            weights += self.offsets[index].float()[..., None]
        return weights.flatten(1)[:, : self.inputs].contiguous()


@triton.jit
def widened(
    codes: tl.tensor, scales: tl.tensor, offsets: tl.tensor, channels: tl.tensor, start: int,
    OUTPUTS: tl.constexpr, BITS: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr, HAS_OFFSET: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[BLOCK_N, BLOCK_K]: the weights of these channels for the inputs from `start` on."""
    wide = channels.to(tl.int64)[:, None]
    width: tl.constexpr = BLOCKS * BLOCK * BITS // 8
    at = start * BITS // 8 + tl.arange(0, BLOCK_K * BITS // 8)[None, :]
    whole = tl.load(codes + wide * width + at, (wide < OUTPUTS) & (at < width), 0).to(tl.int32)
    if BITS == 4:
        whole = tl.join(whole << 28 >> 28, whole >> 4) & (15 if HAS_OFFSET else -1)
    blocks = start // BLOCK + tl.arange(0, BLOCK_K // BLOCK)[None, :]
    present = (wide < OUTPUTS) & (blocks < BLOCKS)
    weights = tl.reshape(whole, [BLOCK_N, BLOCK_K // BLOCK, BLOCK]).to(tl.float32)
    weights *= tl.load(scales + wide * BLOCKS + blocks, present, 0.0).to(tl.float32)[:, :, None]
    if HAS_OFFSET:
        weights += tl.load(offsets + wide * BLOCKS + blocks, present, 0.0).to(tl.float32)[:, :, None]
    return tl.reshape(weights, [BLOCK_N, BLOCK_K])


@triton.jit(do_not_specialize=["count"])
def _product(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, offsets: tl.tensor, bias: tl.tensor, out: tl.tensor, count: int,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, BITS: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
    HAS_OFFSET: tl.constexpr, HAS_BIAS: tl.constexpr,
    SHARE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """Each split sums over SHARE of the inputs, into its own part of `out`."""
    rows, split = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None], tl.program_id(2)
    channels = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    sums = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for step in range(0, SHARE, BLOCK_K):
        start = split * SHARE + step
        weights = widened(
            codes, scales, offsets, channels, start, OUTPUTS, BITS, BLOCK, BLOCKS, HAS_OFFSET, BLOCK_N, BLOCK_K
        )
        inputs = start + tl.arange(0, BLOCK_K)[None, :]
        values = tl.load(x + rows * INPUTS + inputs, (rows < count) & (inputs < INPUTS), 0.0)
        sums += tl.dot(values, tl.trans(weights.to(values.dtype)), input_precision="ieee")
    if HAS_BIAS:
        sums += tl.load(bias + channels, (channels < OUTPUTS) & (split == 0), 0.0)[None, :]
    to = out + (split * count + rows) * OUTPUTS + channels[None, :]
    tl.store(to, sums, (rows < count) & (channels[None, :] < OUTPUTS))


def multiply(x: Tensor, matrix: QuantizedMatrix) -> Tensor:
    count, (outputs, blocks) = len(x), matrix.scales.shape
    if not count:
        return x.new_empty(0, outputs)
    block_m = 16 if count <= 16 else 64
    tiles = (triton.cdiv(count, block_m), triton.cdiv(outputs, BLOCK_N))
    steps = triton.cdiv(matrix.inputs, BLOCK_K)
    steps_each = min(steps, max(_MIN_STEPS, triton.cdiv(steps * math.prod(tiles), _PROGRAMS)))
    splits = triton.cdiv(steps, steps_each)
    # The splits are added afterwards, since atomic additions would come in a different order each time.
    parts = x.new_empty(splits, count, outputs, dtype=x.dtype if splits == 1 else torch.float32)
    optional = (matrix.offsets, matrix.bias)
    _product[(*tiles, splits)](
        *(x, matrix.codes, matrix.scales, *(matrix.scales if one is None else one for one in optional), parts, count),
        *(outputs, matrix.inputs, matrix.bits, matrix.block, blocks, *(one is not None for one in optional)),
        *(steps_each * BLOCK_K, block_m, BLOCK_N, BLOCK_K),
    )
    return parts[0] if splits == 1 else parts.sum(0).to(x.dtype)
