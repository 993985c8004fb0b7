"""The draw over the vocabulary, under the noise of ops/noise.py: each chunk ranks its own, and the ranks are merged.

Nothing is summed, and ties go to the lower id, so a row's ranking is the same in any batch.
"""

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from saguaro.arrays import Doubles
from saguaro.ops import noise
from saguaro.ops.backend import Ranking
from saguaro.ops.cuda.launcher import Launcher, follow
from saguaro.ops.cuda.sampling_table import CHUNK, COUNT, FIELDS, FLOOR, KEY, TEMPERATURE, logits_at, real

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


@triton.jit(do_not_specialize=["capacity"])
def _rank_chunks(
    table: tl.tensor, ranked: tl.tensor, capacity: int, CHUNK: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    follow(CHAINED)
    row, chunk = table + tl.program_id(0) * FIELDS, tl.program_id(1)
    tokens = chunk * CHUNK + tl.arange(0, CHUNK)
    scores = logits_at(row, tokens).to(tl.float64)
    scores = tl.where(scores >= real(row + FLOOR), scores, float("-inf"))
    temperature = real(row + TEMPERATURE)
    if temperature > 0:
        scores += temperature * _gumbel(tl.load(row + KEY).to(tl.uint64, bitcast=True), tokens)
    to = ranked + 2 * (tl.program_id(0).to(tl.int64) * tl.num_programs(1) + chunk) * capacity
    for place in range(tl.load(row + COUNT).to(tl.int32)):
        best, at = tl.max(scores, 0, return_indices=True)
        tl.store(to + 2 * place, best)
        tl.store(to + 2 * place + 1, (chunk * CHUNK + at).to(tl.float64))
        scores = tl.where(tokens == chunk * CHUNK + at, float("-inf"), scores)


@triton.jit(do_not_specialize=["chunks", "capacity"])
def _merge(
    table: tl.tensor, ranked: tl.tensor, out: tl.tensor, chunks: int, capacity: int,
    PADDED: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    follow(CHAINED)
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    heads = 2 * (row * chunks + lanes) * capacity  # where each chunk's best remaining token lies
    for place in range(tl.load(table + row * FIELDS + COUNT).to(tl.int32)):
        best, at = tl.max(tl.load(ranked + heads, lanes < chunks, float("-inf")), 0, return_indices=True)
        token = tl.max(tl.load(ranked + heads + 1, (lanes == at) & (lanes < chunks), 0.0), 0)
        tl.store(out + 2 * (row * capacity + place), best)
        tl.store(out + 2 * (row * capacity + place) + 1, token)
        heads += tl.where(lanes == at, 2, 0)


def rank(launcher: Launcher, table: Tensor, vocab: int, out: Tensor) -> None:
    """Fills `out`, [rows, at least each row's count, 2], with pairs of a score and a token."""
    rows, capacity, _ = out.shape
    chunks = triton.cdiv(vocab, CHUNK)
    ranked = out.new_empty(rows, chunks, capacity, 2)
    launcher.run(_rank_chunks, (rows, chunks), table, ranked, capacity, CHUNK)
    launcher.run(_merge, (rows,), table, ranked, out, chunks, capacity, triton.next_power_of_2(chunks))


def as_ranking(pairs: Doubles) -> Ranking:
    scores, tokens = pairs.transpose(2, 0, 1)
    return Ranking(np.where(scores > -np.inf, tokens, -1).astype(np.int64), scores.astype(np.float32))
