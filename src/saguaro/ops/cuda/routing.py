"""Picks each row's experts, and sorts the rows by expert. No shape depends on the choice, so it all fits in a graph.

A *pair* is a row with one of its experts. Its number is the row times the experts that a row uses, plus their rank.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from saguaro.ops.cuda.arithmetic import ordered_sum, sigmoid
from saguaro.ops.cuda.launcher import Launcher, follow
from saguaro.ops.rules import Routing

# The router's logits that a program takes, over as many rows as that makes.
_LOGITS = 512
# The pairs that a program looks through in one step.
_PAIRS = 512


class Groups(NamedTuple):
    pairs: Tensor  # in order of expert
    # [tiles, 3]: an expert, its tile's first place in `pairs`, and the end of all its places.
    # There are as many tiles as any routing could need, and the last ones are empty.
    tiles: Tensor


@triton.jit(do_not_specialize=["count"])
def _route(
    logits: tl.tensor, selection_bias: tl.tensor, expert_scales: tl.tensor, chosen: tl.tensor, weights: tl.tensor,
    count: int, scale: float, EXPERTS: tl.constexpr, CHOSEN: tl.constexpr, IS_SIGMOID: tl.constexpr,
    RENORMALIZES: tl.constexpr, ROWS: tl.constexpr, PADDED: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    follow(CHAINED)
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    experts = tl.arange(0, PADDED)[None, :]
    is_expert = experts < EXPERTS
    scores = tl.load(logits + rows * EXPERTS + experts, (rows < count) & is_expert, 0.0)
    if IS_SIGMOID:
        scores = sigmoid(scores)
    else:
        scores = tl.where(is_expert, scores, float("-inf"))
        scores = tl.exp(scores - tl.max(scores, 1)[:, None])
        scores /= ordered_sum(scores)[:, None]
    merits = scores
    if selection_bias is not None:
        merits += tl.load(selection_bias + experts, is_expert, 0.0)
    # Even a row of NaN has to pick distinct experts that exist.
    merits = tl.where(is_expert, tl.where(merits > -1e30, merits, -1e30), float("-inf"))

    ranks = tl.full([ROWS, PADDED], -1, tl.int32)
    for rank in range(CHOSEN):
        best = tl.argmax(tl.where(ranks < 0, merits, float("-inf")), 1)
        ranks = tl.where(experts == best[:, None], rank, ranks)
    scores = tl.where(ranks >= 0, scores, 0.0)
    if RENORMALIZES:
        # Sigmoids may all be near zero, so their sum is given a floor.
        scores /= ordered_sum(scores)[:, None] + (1e-6 if IS_SIGMOID else 0.0)
    if expert_scales is not None:
        scores *= tl.load(expert_scales + experts, is_expert, 0.0)
    is_pair = (ranks >= 0) & (rows < count)
    tl.store(chosen + rows * CHOSEN + ranks, experts, is_pair)
    tl.store(weights + rows * CHOSEN + ranks, scores * scale, is_pair)


def route(launcher: Launcher, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Each row's experts and their weights, [rows, chosen]."""
    count, experts = logits.shape
    chosen = logits.new_empty(count, routing.chosen, dtype=torch.int32)
    weights = logits.new_empty(count, routing.chosen)
    padded = triton.next_power_of_2(experts)
    rows = max(1, _LOGITS // padded)
    launcher.run(
        _route,
        (triton.cdiv(count, rows),),
        *(logits, routing.selection_bias, routing.expert_scales, chosen, weights, count, float(routing.scale)),
        *(experts, routing.chosen, routing.is_sigmoid, routing.renormalizes, rows, padded),
    )
    return chosen, weights


@triton.jit
def _store_tile(tiles: tl.tensor, tile: tl.tensor, expert: tl.tensor, first: tl.tensor, end: tl.tensor) -> None:
    tl.store(tiles + 3 * tile, expert)
    tl.store(tiles + 3 * tile + 1, first)
    tl.store(tiles + 3 * tile + 2, end)


@triton.jit(do_not_specialize=["pair_count", "tile_count", "tile_rows"])
def _group(
    chosen: tl.tensor, pairs: tl.tensor, tiles: tl.tensor, pair_count: int, tile_count: int, tile_rows: int,
    PADDED: tl.constexpr, STEP: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """A counting sort. Each program counts the pairs of all experts, and then places those of its own."""
    follow(CHAINED)
    expert, experts = tl.program_id(0), tl.arange(0, PADDED)
    counts = tl.zeros([PADDED], tl.int32)
    for start in range(0, pair_count, STEP):
        some = start + tl.arange(0, STEP)
        counts += tl.histogram(tl.load(chosen + some, some < pair_count, 0), PADDED, some < pair_count)
    tile_counts = tl.cdiv(counts, tile_rows)
    first = tl.sum(tl.where(experts < expert, counts, 0), 0)
    first_tile = tl.sum(tl.where(experts < expert, tile_counts, 0), 0)

    end = first
    for start in range(0, pair_count, STEP):
        some = start + tl.arange(0, STEP)
        is_own = tl.load(chosen + some, some < pair_count, -1) == expert
        tl.store(pairs + end + tl.cumsum(is_own.to(tl.int32), 0) - 1, some, is_own)
        end += tl.sum(is_own.to(tl.int32), 0)
    for tile in range(tl.cdiv(end - first, tile_rows)):
        _store_tile(tiles, first_tile + tile, expert, first + tile * tile_rows, end)
    for spare in range(tl.sum(tile_counts, 0) + expert, tile_count, tl.num_programs(0)):
        _store_tile(tiles, spare, expert, end, end)


def group(launcher: Launcher, chosen: Tensor, experts: int, tile_rows: int) -> Groups:
    count = chosen.numel()
    tile_count = min(experts, count) + (count - 1) // tile_rows
    groups = Groups(chosen.new_empty(count), chosen.new_empty(tile_count, 3))
    padded = max(32, triton.next_power_of_2(experts))  # a histogram has a bin for each thread of a warp, or more
    launcher.run(_group, (experts,), chosen, *groups, count, tile_count, tile_rows, padded, _PAIRS)
    return groups
