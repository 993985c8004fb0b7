"""Weights as blocks of small integers, in a form that belongs to no back end."""

from dataclasses import dataclass

import numpy as np
import torch

from saguaro.arrays import Ints
from saguaro.ops.rules import BLOCK

# Weights converted at a time, so that the float32 copies stay in the processor's cache.
_CHUNK = 1 << 18


@dataclass(frozen=True)
class Blocks:
    """weight = scale * code + offset, where 16 or 32 consecutive inputs share a scale and an offset."""

    codes: torch.Tensor  # int8, [outputs, blocks, 16 or 32], of `bits` signed bits; but 0 to 15 at 4 bits with offsets
    scales: torch.Tensor  # float16 or float32, [outputs, blocks]
    offsets: torch.Tensor | None  # like scales
    bits: int
    inputs: int  # the last block may be padded

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.inputs

    @property
    def zero_point(self) -> int:
        """Added to the codes, it makes them unsigned."""
        return 0 if self.bits == 4 and self.offsets is not None else 1 << self.bits - 1

    @property
    def format(self) -> tuple[object, ...]:
        return self.bits, self.codes.shape[2], self.scales.dtype, self.offsets is None

    def columns(self, inputs: Ints) -> "Blocks | torch.Tensor":
        """Where the cut goes through a block, the same values in float32."""
        block = self.codes.shape[2]
        kept = inputs[::block] // block
        if not np.array_equal(inputs, (kept[:, None] * block + np.arange(block)).ravel()):
            return self.dequantize()[:, inputs]
        offsets = None if self.offsets is None else self.offsets[:, kept]
        return Blocks(self.codes[:, kept], self.scales[:, kept], offsets, self.bits, len(inputs))

    @staticmethod
    def stack(parts: "list[Blocks]") -> "Blocks":
        """They have one format."""
        offsets = [part.offsets for part in parts if part.offsets is not None]
        codes, scales = torch.cat([part.codes for part in parts]), torch.cat([part.scales for part in parts])
        return Blocks(codes, scales, torch.cat(offsets) if offsets else None, parts[0].bits, parts[0].inputs)

    def dequantize(self) -> torch.Tensor:
        weight = self.codes * self.scales.float()[..., None]
        if self.offsets is not None:
            weight += self.offsets.float()[..., None]
        return weight.flatten(1)[:, : self.inputs]


def quantize(weight: torch.Tensor, bits: int) -> Blocks:
    outputs, inputs = weight.shape
    blocks = -(-inputs // BLOCK)
    codes = torch.empty(outputs, blocks, BLOCK, dtype=torch.int8)
    scales = torch.empty(outputs, blocks, dtype=torch.float16)
    step = max(1, _CHUNK // inputs)
    for start in range(0, outputs, step):
        rows = slice(start, start + step)
        x = torch.nn.functional.pad(weight[rows].float(), (0, -inputs % BLOCK)).view(-1, blocks, BLOCK)
        codes[rows], scales[rows] = _round(x, 2 ** (bits - 1))
    return Blocks(codes, scales, None, bits, inputs)


def _round(x: torch.Tensor, reach: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes from -reach to reach - 1. The weight farthest from zero takes the longer side, whatever its sign."""
    low, high = x.amin(-1, keepdim=True), x.amax(-1, keepdim=True)
    # Fitting the scale to the codes by least squares lowers the squared error, but raised the model's divergence.
    scales = (torch.where(high > -low, high, low) / -reach).half().float()
    return (x / scales).nan_to_num_(0, 0, 0).round_().clamp_(-reach, reach - 1), scales[..., 0]
