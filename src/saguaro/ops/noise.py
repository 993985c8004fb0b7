"""Counter-based noise: a function of a 64-bit key and a token id, the same on every back end."""

import numpy as np
from numpy.typing import NDArray

MASK = 2**64 - 1
# The constants of SplitMix64 (Steele, Lea and Flood, 2014).
STEP = 0x9E3779B97F4A7C15
ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


def derive(key: int, counter: int) -> int:
    """64 random bits, which may serve as a key in turn."""
    z = (key + (counter + 1) * STEP) & MASK
    for shift, factor in ROUNDS:
        z = (z ^ z >> shift) * factor & MASK
    return z ^ z >> 31


def derive_each(keys: NDArray[np.uint64], counters: NDArray[np.int64]) -> NDArray[np.uint64]:
    """`derive`, for arrays."""
    z: NDArray[np.uint64] = keys + (counters + 1).astype(np.uint64) * np.uint64(STEP)
    for shift, factor in ROUNDS:
        z = (z ^ z >> np.uint64(shift)) * np.uint64(factor)
    z ^= z >> np.uint64(31)
    return z


def uniform(key: int) -> float:
    """The number in (0, 1) that a key stands for."""
    return ((key >> 12) + 0.5) * 2.0**-52


def gumbel_each(keys: NDArray[np.uint64], tokens: NDArray[np.int64]) -> NDArray[np.float64]:
    """The Gumbel noise of each token under its key."""
    small = ((derive_each(keys, tokens) >> np.uint64(12)) + 0.5) * 2.0**-52
    noise: NDArray[np.float64] = -np.log(-np.log1p(-small))
    return noise
