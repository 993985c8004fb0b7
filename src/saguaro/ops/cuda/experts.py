"""A mixture of experts with no work on the host. The pairs of a row and its expert are sorted by expert, and each
program multiplies one tile of one expert's pairs. No shape depends on the routing, so it all fits in a graph."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from saguaro.ops.cuda.product import BLOCK_K, BLOCK_N, QuantizedMatrix, widened
from saguaro.ops.reference import PlainMatrix
from saguaro.ops.rules import Expert
from saguaro.ops.transfers import upload

# Pairs in a tile. It is the smallest side that tl.dot takes, since most experts get only a few.
_TILE = 16


class Bank(NamedTuple):
    """The same matrix of every expert."""

    first: PlainMatrix | QuantizedMatrix  # the others have its shape and types
    addresses: Tensor  # [experts, 4]: of the arrays that `_arrays` lists

    @staticmethod
    def of(matrices: Sequence[PlainMatrix | QuantizedMatrix]) -> "Bank":
        addresses = np.array([[array.data_ptr() for array in _arrays(matrix)] for matrix in matrices], np.int64)
        return Bank(matrices[0], upload(addresses, _arrays(matrices[0])[0].device))


class Banks(NamedTuple):
    gate_up: list[Bank]
    down: Bank

    @staticmethod
    def of(experts: Sequence[Expert]) -> "Banks":
        gate_up = zip(*(expert.gate_up for expert in experts), strict=True)
        return Banks([Bank.of(matrices) for matrices in gate_up], Bank.of([expert.down for expert in experts]))


class Tiles(NamedTuple):
    pairs: Tensor  # in order of expert; a pair's number is its row times `chosen`, plus its rank
    table: Tensor  # [tiles, 3]: an expert, its tile's first place in `pairs`, and the end of all its places


def _arrays(matrix: PlainMatrix | QuantizedMatrix) -> list[Tensor]:
    """The weights, scales, offsets and bias. The weights stand in for whichever it lacks."""
    if isinstance(matrix, PlainMatrix):
        listed = [matrix.weight, None, None, matrix.bias]
    else:
        listed = [matrix.codes, matrix.scales, matrix.offsets, matrix.bias]
    assert listed[0] is not None
    return [listed[0] if array is None else array for array in listed]


def tiles_of(chosen: Tensor, experts: int) -> Tiles:
    """`chosen` is [rows, chosen]. There are as many tiles as any routing could need, and the last ones are empty."""
    by_expert, pairs = chosen.flatten().sort(stable=True)
    bounds = torch.searchsorted(by_expert, torch.arange(experts + 1, device=chosen.device))
    counts = (bounds.diff() + _TILE - 1) // _TILE
    ends = counts.cumsum(0)
    tiles = torch.arange(min(experts, len(pairs)) + len(pairs) // _TILE, device=chosen.device)
    owners = torch.searchsorted(ends, tiles, right=True).clamp(max=experts - 1)
    firsts = bounds[owners] + (tiles - (ends - counts)[owners]) * _TILE
    return Tiles(pairs, torch.stack([owners, firsts, bounds[owners + 1]], 1))


@triton.jit
def _expert_product(
    x: tl.tensor, pairs: tl.tensor, tiles: tl.tensor, addresses: tl.tensor,
    like_weights: tl.tensor, like_scales: tl.tensor, like_offsets: tl.tensor, like_bias: tl.tensor, out: tl.tensor,
    PAIRS_A_ROW: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    BITS: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr, HAS_OFFSET: tl.constexpr, HAS_BIAS: tl.constexpr,
    TILE: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    tile = tiles + 3 * tl.program_id(0)
    own, first, end = addresses + 4 * tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    if first < end:
        weights = tl.multiple_of(tl.load(own).to(like_weights.dtype), 16)
        scales, offsets = tl.load(own + 1).to(like_scales.dtype), tl.load(own + 2).to(like_offsets.dtype)
        places = first + tl.arange(0, TILE)
        is_pair, pair = (places < end)[:, None], tl.load(pairs + places, places < end, 0)[:, None]
        channels = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
        sums = tl.zeros([TILE, BLOCK_N], tl.float32)
        for start in range(0, INPUTS, BLOCK_K):
            inputs = start + tl.arange(0, BLOCK_K)[None, :]
            values = tl.load(x + pair // PAIRS_A_ROW * INPUTS + inputs, is_pair & (inputs < INPUTS), 0.0)
            if BITS:
                part = widened(
                    weights,
                    scales,
                    offsets,
                    channels,
                    start,
                    OUTPUTS,
                    BITS,
                    BLOCK,
                    BLOCKS,
                    HAS_OFFSET,
                    BLOCK_N,
                    BLOCK_K,
                )
            else:
                is_inside = (channels[:, None] < OUTPUTS) & (inputs < INPUTS)
                part = tl.load(weights + channels[:, None] * INPUTS + inputs, is_inside, 0.0)
            sums += tl.dot(values, tl.trans(part.to(values.dtype)), input_precision="ieee")
        if HAS_BIAS:
            bias = tl.load(own + 3).to(like_bias.dtype)
            sums += tl.load(bias + channels, channels < OUTPUTS, 0.0).to(tl.float32)[None, :]
        tl.store(out + pair * OUTPUTS + channels[None, :], sums, is_pair & (channels[None, :] < OUTPUTS))


def multiply(x: Tensor, bank: Bank, tiles: Tiles, dtype: torch.dtype) -> Tensor:
    """A row for each pair. `x` has one for each pair too, or for each row. `dtype` serves for quantised weights."""
    matrix = bank.first
    if isinstance(matrix, PlainMatrix):
        dtype, outputs, encoding = matrix.weight.dtype, len(matrix.weight), (0, 1, 1, False)
    else:
        outputs, blocks = matrix.scales.shape
        encoding = (matrix.bits, matrix.block, blocks, matrix.offsets is not None)
    out = x.new_empty(len(tiles.pairs), outputs, dtype=dtype)
    _expert_product[(len(tiles.table), triton.cdiv(outputs, BLOCK_N))](
        *(x.to(dtype).contiguous(), tiles.pairs, tiles.table, bank.addresses, *_arrays(matrix), out),
        *(len(tiles.pairs) // len(x), outputs, x.shape[1], *encoding, matrix.bias is not None),
        *(_TILE, BLOCK_N, BLOCK_K),
    )
    return out
