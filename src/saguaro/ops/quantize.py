"""Weights as blocks of small integers, in a form that belongs to no back end."""

from dataclasses import dataclass

import torch

BLOCK = 32
# Weights converted at a time, so that the float32 copies stay in the processor's cache.
_CHUNK = 1 << 18


@dataclass(frozen=True)
class Blocks:
    """weight = scale * code + offset, where 16 or 32 consecutive inputs share a scale and an offset."""

    codes: torch.Tensor  # int8, [outputs, blocks, 16 or 32], each within `bits` signed bits
    scales: torch.Tensor  # float16, [outputs, blocks]
    offsets: torch.Tensor | None  # like scales
    bits: int
    inputs: int  # the last block may be padded

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.inputs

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
    largest = 2 ** (bits - 1) - 1
    step = max(1, _CHUNK // inputs)
    for start in range(0, outputs, step):
        rows = slice(start, start + step)
        x = torch.nn.functional.pad(weight[rows].float(), (0, -inputs % BLOCK)).view(-1, blocks, BLOCK)
        scales[rows] = x.abs().amax(-1) / largest
        codes[rows] = (x / scales[rows, :, None]).nan_to_num_(0).round_().clamp_(-largest, largest)
    return Blocks(codes, scales, None, bits, inputs)
