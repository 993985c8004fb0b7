"""Min-p, top-k and top-p for a whole batch, with no sort. Each row's floor is found two bits at a time."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from saguaro.ops.backend import Filter
from saguaro.ops.transfers import upload

_BLOCK = 2048


@triton.jit
def _as_float(key: tl.tensor) -> tl.tensor:
    """The float32 numbers in rising order have the keys from 0 to 2^32, with NaNs at both ends."""
    bits = tl.where(key >= 2**31, key - 2**31, -1 - key)
    return bits.to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _weights_above(
    row: tl.tensor, vocab: int, floors: tl.tensor, peak: tl.tensor, sharpness: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """For each of four floors, the weight of the tokens that reach it. With a sharpness of 0, each weighs one."""
    sums = tl.zeros([4, BLOCK], tl.float32)
    for start in range(0, vocab, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        logits = tl.load(row + tokens, tokens < vocab, float("-inf"))
        weights = tl.where(logits > float("-inf"), tl.exp((tl.maximum(logits, -3e38) - peak) * sharpness), 0.0)
        sums += tl.where(logits[None, :] >= floors[:, None], weights[None, :], 0.0)
    return tl.sum(sums, 1)


@triton.jit
def _raised_floor(
    row: tl.tensor, vocab: int, floor: tl.tensor, needed: tl.tensor, peak: tl.tensor, sharpness: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The highest floor that still keeps the `needed` weight, if that is above the given one."""
    key, digits = tl.zeros([], tl.int64), tl.arange(0, 4).to(tl.int64)
    for step in range(16):
        keys = key + (digits << (30 - 2 * step))
        is_enough = _weights_above(row, vocab, _as_float(keys), peak, sharpness, BLOCK) >= needed
        key = tl.max(tl.where(is_enough, keys, key), 0)
    found = _as_float(key)
    return tl.where(found > floor, found, floor)


@triton.jit(do_not_specialize=["logits", "stride", "vocab"])
def _cutoff(logits: tl.tensor, rules: tl.tensor, out: tl.tensor, stride: int, vocab: int, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0)
    row, rule = logits + index.to(tl.int64) * stride, rules + 4 * index
    sharpness, top_k, top_p = tl.load(rule).to(tl.float32), tl.load(rule + 1).to(tl.float32), tl.load(rule + 2)
    peaks = tl.full([BLOCK], float("-inf"), tl.float32)
    for start in range(0, vocab, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        some = tl.load(row + tokens, tokens < vocab, float("-inf"))
        peaks = tl.where(some > peaks, some, peaks)  # which leaves NaN out
    peak = tl.max(peaks, 0)
    floor = (peak.to(tl.float64) + tl.load(rule + 3)).to(tl.float32)
    if top_k > 0:
        floor = _raised_floor(row, vocab, floor, top_k, peak, tl.zeros([], tl.float32), BLOCK)
    if top_p < 1:
        total = tl.max(_weights_above(row, vocab, floor + tl.zeros([4], tl.float32), peak, sharpness, BLOCK), 0)
        # However small top_p is, the best token stays. Its weight is one.
        needed = tl.maximum((top_p * total).to(tl.float32), 0.5)
        floor = _raised_floor(row, vocab, floor, needed, peak, sharpness, BLOCK)
    tl.store(out + index, floor.to(tl.float64))


def cutoffs(logits: Tensor, filters: Sequence[Filter]) -> Tensor:
    rules = [
        (1 / one.temperature, one.top_k, one.top_p, one.temperature * math.log(one.min_p) if one.min_p else -math.inf)
        for one in filters
    ]
    (rows, vocab), table = logits.shape, upload(np.array(rules, np.float64), logits.device)
    floors = logits.new_empty(rows, dtype=torch.float64)
    _cutoff[(rows,)](
        logits, table, floors, logits.stride(0), vocab, min(_BLOCK, triton.next_power_of_2(vocab)), num_warps=16
    )
    return floors
