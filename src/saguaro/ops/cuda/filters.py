"""Min-p, top-k and top-p for a whole batch, with no sort: a radix search for each row's floor.

A logit's *key* is an integer of 32 bits that rises with it. Top-k and top-p each want the highest floor that keeps
enough weight: a token weighs one for top-k, and its probability for top-p. Each step weighs the 16 floors that the
next digit of the key could give, with a program for each chunk of the vocabulary. Weights are integers, so their sums
do not depend on the order in which the programs add them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from saguaro.ops.cuda.launcher import Launcher, follow
from saguaro.ops.cuda.sampling_table import CHUNK, FIELDS, MIN_P_GAP, TEMPERATURE, TOP_K, TOP_P, logits_at, real

_DIGIT_BITS = tl.constexpr(4)
_DIGITS = tl.constexpr(16)
_STEPS = tl.constexpr(8)
# The weight of the likeliest token under top-p. A vocabulary of four million cannot overflow the sum.
_FULL_WEIGHT = tl.constexpr(2.0**40)
# A row's workspace holds the weights that each step of top-k has found, then those of top-p, then the highest key.
_TOP_P_AT = tl.constexpr(_STEPS.value * _DIGITS.value)
_PEAK_AT = tl.constexpr(2 * _TOP_P_AT.value)
_WORKSPACE = tl.constexpr(_PEAK_AT.value + 1)
_SIGN = tl.constexpr(2**31)


@triton.jit
def _key_of(logits: tl.tensor) -> tl.tensor:
    bits = tl.where(logits == 0, 0, logits.to(tl.int32, bitcast=True)).to(tl.int64)  # minus zero is zero
    return tl.where(bits >= 0, bits + _SIGN, -1 - bits)


@triton.jit
def _logit_of(key: tl.tensor) -> tl.tensor:
    return tl.where(key >= _SIGN, key - _SIGN, -1 - key).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _in_place(digits: tl.tensor, step: tl.tensor) -> tl.tensor:
    """What these digits add to a key. The first step finds the highest."""
    return digits.to(tl.int64) << 32 - (step + 1) * _DIGIT_BITS


@triton.jit
def _digits_found(weights: tl.tensor, needed: tl.tensor, steps: int) -> tl.tensor:
    """The key as far as the first steps of a search have settled it."""
    step = tl.arange(0, _STEPS)
    digits = tl.arange(0, _DIGITS)[None, :]
    is_enough = tl.load(weights + step[:, None] * _DIGITS + digits, step[:, None] < steps, 0) >= needed
    return tl.sum(_in_place(tl.max(tl.where(is_enough, digits, 0), 1), step), 0)


@triton.jit
def _min_p_floor(row: tl.tensor, workspace: tl.tensor) -> tl.tensor:
    gap = real(row + MIN_P_GAP)
    peak = tl.where(gap > float("-inf"), _logit_of(tl.load(workspace + _PEAK_AT)), 0.0)
    return _key_of((peak.to(tl.float64) + gap).to(tl.float32))


@triton.jit
def _top_k_floor(row: tl.tensor, workspace: tl.tensor) -> tl.tensor:
    """A search that was not made has found no weight, and so gives the lowest key."""
    needed = tl.maximum(tl.load(row + TOP_K), 1)
    return tl.maximum(_min_p_floor(row, workspace), _digits_found(workspace, needed, _STEPS))


@triton.jit
def _needed_by_top_p(row: tl.tensor, workspace: tl.tensor) -> tl.tensor:
    """The first step has weighed all that top-k keeps. However small top_p is, the best token stays."""
    total = tl.load(workspace + _TOP_P_AT).to(tl.float64)
    return tl.maximum(tl.ceil(real(row + TOP_P) * total).to(tl.int64), 1)


@triton.jit
def _find_peak(table: tl.tensor, workspaces: tl.tensor, CHUNK: tl.constexpr, CHAINED: tl.constexpr) -> None:
    follow(CHAINED)
    logits = logits_at(table + tl.program_id(0) * FIELDS, tl.program_id(1) * CHUNK + tl.arange(0, CHUNK))
    tl.atomic_max(workspaces + tl.program_id(0) * _WORKSPACE + _PEAK_AT, _key_of(tl.max(logits, 0)), sem="relaxed")


@triton.jit(do_not_specialize=["step"])
def _weigh(
    table: tl.tensor,
    workspaces: tl.tensor,
    step: int,
    IS_TOP_P: tl.constexpr,
    CHUNK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    follow(CHAINED)
    row, workspace = table + tl.program_id(0) * FIELDS, workspaces + tl.program_id(0) * _WORKSPACE
    if real(row + TOP_P) < 1 if IS_TOP_P else tl.load(row + TOP_K) > 0:
        logits = logits_at(row, tl.program_id(1) * CHUNK + tl.arange(0, CHUNK))
        keys, is_token = _key_of(logits), logits > float("-inf")
        if IS_TOP_P:
            sums, needed = workspace + _TOP_P_AT, _needed_by_top_p(row, workspace)
            peak = _logit_of(tl.load(workspace + _PEAK_AT))
            is_lower = is_token & (logits < peak)
            gaps = tl.where(is_lower, logits, 0.0) - tl.where(is_lower, peak, 0.0)
            sharpness = (1 / tl.maximum(real(row + TEMPERATURE), 1e-30)).to(tl.float32)
            weights = (tl.exp(gaps * sharpness) * _FULL_WEIGHT).to(tl.int64)
            weights = tl.where(is_token & (keys >= _top_k_floor(row, workspace)), weights, 0)
        else:
            sums, needed = workspace, tl.load(row + TOP_K)
            weights = is_token.to(tl.int64)
        digits = tl.arange(0, _DIGITS)
        floors = _digits_found(sums, needed, step) + _in_place(digits, step)
        kept = tl.sum(tl.where(keys[None, :] >= floors[:, None], weights[None, :], 0), 1)
        tl.atomic_add(sums + step * _DIGITS + digits, kept, kept > 0, sem="relaxed")


@triton.jit
def _settle(table: tl.tensor, workspaces: tl.tensor, floors: tl.tensor, CHAINED: tl.constexpr) -> None:
    follow(CHAINED)
    row, workspace = table + tl.program_id(0) * FIELDS, workspaces + tl.program_id(0) * _WORKSPACE
    top_p_floor = _digits_found(workspace + _TOP_P_AT, _needed_by_top_p(row, workspace), _STEPS)
    floor = _logit_of(tl.maximum(_top_k_floor(row, workspace), top_p_floor))
    tl.store(floors + tl.program_id(0), floor.to(tl.float64))


def find_floors(launcher: Launcher, table: Tensor, vocab: int, out: Tensor, has_top_k: bool, has_top_p: bool) -> None:
    rows = len(out)
    grid = (rows, triton.cdiv(vocab, CHUNK))
    workspaces = torch.zeros(rows, _WORKSPACE.value, dtype=torch.int64, device=out.device)
    launcher.run(_find_peak, grid, table, workspaces, CHUNK)
    for is_top_p, is_wanted in ((False, has_top_k), (True, has_top_p)):
        if is_wanted:
            for step in range(_STEPS.value):
                launcher.run(_weigh, grid, table, workspaces, step, is_top_p, CHUNK, warps=8)
    launcher.run(_settle, (rows,), table, workspaces, out, warps=1)
