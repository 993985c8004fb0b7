"""The weight-only product: integer weights are widened in registers, and activations keep their type."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from saguaro.ops.blocks import Blocks

# Narrow, so that even a draft's matrices give every multiprocessor a program.
_BLOCK_N, _BLOCK_K = 32, 128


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
    def of(weight: Blocks, bias: Tensor | None, device: torch.device) -> "QuantizedMatrix":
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


@triton.jit(do_not_specialize=["count"])
def _product(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, offsets: tl.tensor, bias: tl.tensor, out: tl.tensor, count: int,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, BITS: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
    HAS_OFFSET: tl.constexpr, HAS_BIAS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    rows = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    channels = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    wide = channels.to(tl.int64)[:, None]
    width: tl.constexpr = BLOCKS * BLOCK * BITS // 8
    sums = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, INPUTS, BLOCK_K):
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
        inputs = start + tl.arange(0, BLOCK_K)[None, :]
        values = tl.load(x + rows * INPUTS + inputs, (rows < count) & (inputs < INPUTS), 0.0)
        narrow = tl.reshape(weights, [BLOCK_N, BLOCK_K]).to(values.dtype)
        sums += tl.dot(values, tl.trans(narrow), input_precision="ieee")
    if HAS_BIAS:
        sums += tl.load(bias + channels, channels < OUTPUTS, 0.0)[None, :]
    tl.store(out + rows * OUTPUTS + channels[None, :], sums, (rows < count) & (channels[None, :] < OUTPUTS))


def multiply(x: Tensor, matrix: QuantizedMatrix) -> Tensor:
    count, (outputs, blocks) = len(x), matrix.scales.shape
    out, block_m = x.new_empty(count, outputs), 16 if count <= 16 else 64
    optional = (matrix.offsets, matrix.bias)
    if count:
        _product[(triton.cdiv(count, block_m), triton.cdiv(outputs, _BLOCK_N))](
            *(x, matrix.codes, matrix.scales, *(matrix.scales if one is None else one for one in optional), out, count),
            *(outputs, matrix.inputs, matrix.bits, matrix.block, blocks, *(one is not None for one in optional)),
            *(block_m, _BLOCK_N, _BLOCK_K),
        )
    return out
