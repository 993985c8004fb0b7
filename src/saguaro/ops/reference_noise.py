"""The Gumbel noise of ops/noise.py over a whole vocabulary, in plain torch."""

import torch

from saguaro.ops.noise import MASK, ROUNDS, STEP


def gumbel(key: int, vocab: int) -> torch.Tensor:
    """The float64 noise of each token: `uniform(derive(key, token))`, made Gumbel.

    With 52 bits it reaches 36, where the largest of 150,000 draws is near 12.
    """
    z = torch.arange(1, vocab + 1) * signed(STEP) + signed(key)
    for shift, factor in ROUNDS:
        z = (z ^ _shifted(z, shift)) * signed(factor)
    small = (_shifted(z ^ _shifted(z, 31), 12).double() + 0.5) * 2.0**-52
    return -torch.log(-torch.log1p(-small))


def signed(bits: int) -> int:
    """The int64 with the same 64 bits."""
    return bits - (bits >> 63 << 64)


def _shifted(z: torch.Tensor, shift: int) -> torch.Tensor:
    return z >> shift & (MASK >> shift)
