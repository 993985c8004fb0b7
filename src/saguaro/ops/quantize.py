"""Rounds float weights to our own blocks of 8, 5 or 4 bits."""

from dataclasses import replace

import torch

from saguaro.ops.blocks import Encoding, QuantizedBlocks

# Weights converted at a time, so that the float32 copies stay in the processor's cache.
_CHUNK = 1 << 18


def quantize(weight: torch.Tensor, bits: int) -> QuantizedBlocks:
    encoding = Encoding(bits=bits)
    outputs, inputs = weight.shape
    block = encoding.block
    blocks = -(-inputs // block)
    codes = torch.empty(outputs, blocks, block, dtype=torch.uint8)
    scales = torch.empty(outputs, blocks, dtype=torch.float16)
    step = max(1, _CHUNK // inputs)
    for start in range(0, outputs, step):
        rows = slice(start, start + step)
        x = torch.nn.functional.pad(weight[rows].float(), (0, -inputs % block)).view(-1, blocks, block)
        values, scales[rows] = _round(x, encoding.zero_point)
        codes[rows] = values.add_(encoding.zero_point)
    return replace(QuantizedBlocks.of(encoding, codes.numpy(), [scales.numpy()]), inputs=inputs)


def _round(x: torch.Tensor, reach: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Values from -reach to reach - 1. The weight farthest from zero takes the longer side, whatever its sign."""
    low, high = x.amin(-1, keepdim=True), x.amax(-1, keepdim=True)
    # Fitting the scale to the codes by least squares lowers the squared error, but raised the model's divergence.
    scales = (torch.where(high > -low, high, low) / -reach).half().float()
    return (x / scales).nan_to_num_(0, 0, 0).round_().clamp_(-reach, reach - 1), scales[..., 0]
