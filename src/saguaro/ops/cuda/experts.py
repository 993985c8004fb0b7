"""A mixture of experts. Each program multiplies one tile of one expert's pairs, which routing.py has grouped."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from saguaro.ops.cuda import elementwise, product, routing
from saguaro.ops.cuda.arithmetic import Curve
from saguaro.ops.cuda.launcher import Launcher, follow
from saguaro.ops.cuda.matrices import Arrays, CudaMatrix, reordered
from saguaro.ops.cuda.product import multiply_tile
from saguaro.ops.cuda.routing import Groups
from saguaro.ops.cuda.tiles import Shape, reference_tile
from saguaro.ops.rules import Expert, Routing
from saguaro.ops.transfers import upload

# The pairs in a tile. The narrow one is the least that tensor cores take, since in decoding an expert gets few.
_NARROW, _WIDE = 16, 64
_ARRAYS = tl.constexpr(len(Arrays._fields))
_COLUMNS = 1024


class Bank(NamedTuple):
    """The same matrix of every expert."""

    first: CudaMatrix  # the others have its shape and types
    addresses: Tensor  # [experts, arrays]
    orders: Tensor | None  # [experts, stored inputs]

    @staticmethod
    def of(matrices: Sequence[CudaMatrix]) -> "Bank":
        addresses = [[0 if array is None else array.data_ptr() for array in matrix.arrays] for matrix in matrices]
        on_device = upload(np.array(addresses, np.int64), matrices[0].arrays.weights.device)
        orders = [matrix.order for matrix in matrices if matrix.order is not None]
        return Bank(matrices[0], on_device, torch.stack(orders) if orders else None)


class Banks(NamedTuple):
    gate_up: list[Bank]
    down: Bank

    @staticmethod
    def of(experts: Sequence[Expert]) -> "Banks":
        gate_up = zip(*(expert.gate_up for expert in experts), strict=True)
        return Banks([Bank.of(matrices) for matrices in gate_up], Bank.of([expert.down for expert in experts]))


@triton.jit
def _array_at(address: tl.tensor, like: tl.tensor) -> tl.tensor:
    return tl.multiple_of(tl.load(address).to(like.dtype), 16)


@triton.jit(do_not_specialize=["pairs_a_row"])
def _expert_product(
    x: tl.tensor, out: tl.tensor, pairs: tl.tensor, tiles: tl.tensor, addresses: tl.tensor,
    weights: tl.tensor, scales: tl.tensor, offsets: tl.tensor, channel_scales: tl.tensor, bias: tl.tensor,
    pairs_a_row: int, outputs: int, inputs: int,
    FORM: tl.constexpr, CURVE: tl.constexpr, TILE: tl.constexpr, PAIRED: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """It is given the first expert's arrays, for their types."""
    follow(CHAINED)
    tile = tiles + 3 * tl.program_id(0)
    own = addresses + tl.load(tile) * _ARRAYS
    first, end = tl.load(tile + 1), tl.load(tile + 2)
    weights = _array_at(own, weights)
    if scales is not None:
        scales = _array_at(own + 1, scales)
    if offsets is not None:
        offsets = _array_at(own + 2, offsets)
    if channel_scales is not None:
        channel_scales = _array_at(own + 3, channel_scales)
    if bias is not None:
        bias = _array_at(own + 4, bias)
    if first < end:
        places = first + tl.arange(0, TILE.rows)
        pair = tl.load(pairs + places, places < end, 0)
        multiply_tile(
            x, out, pair // pairs_a_row, pair, places < end, weights, scales, offsets, channel_scales, bias,
            tl.program_id(1), outputs, inputs, FORM, CURVE, TILE, PAIRED,
        )  # fmt: skip


@triton.jit
def _combine(
    results: tl.tensor, weights: tl.tensor, out: tl.tensor, width: int,
    CHOSEN: tl.constexpr, COLUMNS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Adds a row's weighted results, in the order of their ranks."""
    follow(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([COLUMNS], tl.float32)
    for rank in tl.static_range(CHOSEN):
        pair = row * CHOSEN + rank
        total += tl.load(weights + pair) * tl.load(results + pair * width + columns, columns < width, 0.0)
    tl.store(out + row * width + columns, total, columns < width)


def mix(launcher: Launcher, x: Tensor, logits: Tensor, banks: Banks, rule: Routing, curve: Curve) -> Tensor:
    """`x` has the type that the experts' products take. The result is float32."""
    count, experts = logits.shape
    chosen, weights = routing.route(launcher, logits, rule)
    is_crowded = chosen.numel() > _NARROW * experts and x.dtype != torch.float32
    tile_rows = _WIDE if is_crowded and launcher.features.wide_tiles else _NARROW
    groups = routing.group(launcher, chosen, experts, tile_rows)

    def multiply(rows: Tensor, bank: Bank, fused_curve: Curve | None = None) -> Tensor:
        if bank.orders is not None:
            by_pair = rows[:, None].expand(-1, chosen.numel() // len(rows), -1).flatten(0, 1)
            rows = reordered(by_pair, bank.orders[chosen.flatten()])
        return _multiply(launcher, rows, bank, groups, tile_rows, fused_curve)

    if len(banks.gate_up) == 1 and launcher.features.fused_kernels:
        units = multiply(x, banks.gate_up[0], curve)
    else:
        gate_up = torch.cat([multiply(x, bank) for bank in banks.gate_up], 1)
        units = elementwise.gate(launcher, gate_up, curve, x.dtype)
    results = multiply(units, banks.down)

    width = results.shape[1]
    out = results.new_empty(count, width)
    launcher.run(_combine, (count, triton.cdiv(width, _COLUMNS)), results, weights, out, width, rule.chosen, _COLUMNS)
    return out


def _multiply(launcher: Launcher, x: Tensor, bank: Bank, groups: Groups, tile_rows: int, curve: Curve | None) -> Tensor:
    """A row for each pair. `x` has one for each pair too, or for each row."""
    matrix = bank.first
    x = x.to(matrix.input_dtype(x.dtype))
    tile = replace(reference_tile(Shape.of(matrix, x.dtype, curve)), rows=tile_rows)
    out = product.new_result(x, len(groups.pairs), matrix, curve)
    launcher.run(
        _expert_product,
        (len(groups.tiles), triton.cdiv(matrix.outputs, tile.channels)),
        *(x, out, *groups, bank.addresses, *matrix.arrays),
        *(len(groups.pairs) // len(x), matrix.outputs, matrix.inputs),
        *(matrix.form, curve, tile, product.unpacks_pairs(launcher, matrix)),
        warps=tile.warps,
        stages=tile.stages if tile_rows == _NARROW else 3,  # four wide stages overflow the smaller cards
    )
    return out
