"""The draw over the vocabulary, under the noise of ops/noise.py: each chunk ranks its own, and the ranks are merged."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from saguaro.arrays import Doubles
from saguaro.ops import noise
from saguaro.ops.backend import Draws, Ranking
from saguaro.ops.transfers import upload

_CHUNK = 1024
_STEP = tl.constexpr(noise.STEP)
_SHIFT_1, _FACTOR_1, _SHIFT_2, _FACTOR_2 = (tl.constexpr(number) for pair in noise.ROUNDS for number in pair)


@triton.jit
def _gumbel(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    z = key + (tokens + 1).to(tl.uint64) * _STEP
    z = (z ^ z >> _SHIFT_1) * _FACTOR_1
    z = (z ^ z >> _SHIFT_2) * _FACTOR_2
    small = (((z ^ z >> 31) >> 12).to(tl.float64) + 0.5) * 2.0**-52
    # 1 - small is exact, so this loses nothing against log1p.
    return -tl.log(-tl.log(1 - small))


@triton.jit(do_not_specialize=["logits", "stride", "vocab", "count"])
def _rank_chunks(
    logits: tl.tensor, rules: tl.tensor, floors: tl.tensor, ranked: tl.tensor, stride: int, vocab: int, count: int,
    CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    row, chunk = tl.program_id(0), tl.program_id(1)
    tokens = chunk * CHUNK + tl.arange(0, CHUNK)
    temperature = tl.load(rules + 2 * row).to(tl.float64, bitcast=True)
    floor = tl.load(floors + row)
    scores = tl.load(logits + row.to(tl.int64) * stride + tokens, tokens < vocab, float("-inf")).to(tl.float64)
    scores = tl.where(scores >= floor, scores, float("-inf"))  # which also rules NaN out
    if temperature > 0:
        scores += temperature * _gumbel(tl.load(rules + 2 * row + 1).to(tl.uint64, bitcast=True), tokens)
    to = ranked + 2 * (row * tl.num_programs(1) + chunk) * count
    for place in range(count):
        best, at = tl.max(scores, 0, return_indices=True)
        tl.store(to + 2 * place, best)
        tl.store(to + 2 * place + 1, (chunk * CHUNK + at).to(tl.float64))
        scores = tl.where(tokens == chunk * CHUNK + at, float("-inf"), scores)


@triton.jit(do_not_specialize=["chunks", "count"])
def _merge(ranked: tl.tensor, out: tl.tensor, chunks: int, count: int, BLOCK: tl.constexpr) -> None:
    row, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    heads = 2 * (row * chunks + lanes) * count  # where each chunk's best remaining token lies
    for place in range(count):
        best, at = tl.max(tl.load(ranked + heads, lanes < chunks, float("-inf")), 0, return_indices=True)
        token = tl.sum(tl.load(ranked + heads + 1, (lanes == at) & (lanes < chunks), 0.0), 0)
        tl.store(out + 2 * (row * count + place), best)
        tl.store(out + 2 * (row * count + place) + 1, token)
        heads += tl.where(lanes == at, 2, 0)


def rank(logits: Tensor, draws: Draws, count: int) -> Tensor:
    """[rows, count, 2]: pairs of a score and a token, which stay on the device."""
    (rows, vocab), chunks, device = logits.shape, triton.cdiv(logits.shape[1], _CHUNK), logits.device
    rules = upload(np.stack([draws.temperatures.view(np.int64), draws.keys.view(np.int64)], 1), device)
    floors = draws.floors if isinstance(draws.floors, Tensor) else upload(draws.floors, device)
    ranked, out = (logits.new_empty(rows, length, 2, dtype=torch.float64) for length in (chunks * count, count))
    _rank_chunks[(rows, chunks)](logits, rules, floors, ranked, logits.stride(0), vocab, count, _CHUNK)
    _merge[(rows,)](ranked, out, chunks, count, triton.next_power_of_2(chunks))
    return out


def choose_and_rank(logits: Tensor, draws: Draws, count: int) -> Tensor:
    """[rows, 1 + count, 2]: each row's sample, and then its ranking under the same noise but with no floor."""
    ranked = rank(logits, draws.without_floors(), count)
    has_floors = isinstance(draws.floors, Tensor) or (draws.floors > -np.inf).any()
    return torch.cat([rank(logits, draws, 1) if has_floors else ranked[:, :1], ranked], 1)


def as_ranking(pairs: Doubles) -> Ranking:
    scores, tokens = pairs.transpose(2, 0, 1)
    return Ranking(np.where(scores > -np.inf, tokens, -1).astype(np.int64), scores.astype(np.float32))
