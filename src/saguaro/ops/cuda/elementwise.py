"""Kernels in which each output depends on a few inputs and on no sum: embeddings, angles and activations."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from saguaro.ops.cuda.arithmetic import Curve, activated, gated
from saguaro.ops.cuda.inputs import FIELDS, POSITION, TOKEN
from saguaro.ops.cuda.launcher import Launcher, follow
from saguaro.ops.cuda.matrices import CudaMatrix
from saguaro.ops.cuda.product import PLACES, SLAB, ZERO_POINT
from saguaro.ops.reference import embedded

# The outputs of one program.
_BLOCK = tl.constexpr(1024)
_TURN = tl.constexpr(2 * math.pi)


def _grid(outputs: int) -> tuple[int]:
    return (triton.cdiv(outputs, _BLOCK.value),)


@triton.jit
def _places(count: int, width: int) -> tuple[tl.tensor, ...]:
    """The row and column of each of this program's outputs, and whether it exists."""
    at = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    row = at // width
    return row, (at - row * width).to(tl.int32), row < count


@triton.jit(do_not_specialize=["count", "first", "vocab"])
def _embed(
    rows: tl.tensor, weights: tl.tensor, scales: tl.tensor, offsets: tl.tensor, out: tl.tensor,
    count: int, first: int, vocab: int, width: int, FORM: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    follow(CHAINED)
    row, column, exists = _places(count, width)
    token = tl.load(rows + row * FIELDS + TOKEN, exists, 0).to(tl.int64) - first
    is_held = exists & (token >= 0) & (token < vocab)
    if FORM.bits == 0:
        values = tl.load(weights + token * width + column, is_held, 0.0).to(tl.float32)
    else:
        block = (column // SLAB * vocab + token) * (SLAB // FORM.block) + column % SLAB // FORM.block
        within = column % FORM.block
        if FORM.bits == 8:
            codes = tl.load(weights + block * FORM.block + within, is_held, 0).to(tl.int32)
        else:
            quarter: tl.constexpr = FORM.block // PLACES
            words = tl.load(weights + block * quarter + within % quarter, is_held, 0).to(tl.int32)
            codes = (words >> 4 * (within // quarter) & 15) - (ZERO_POINT if offsets is None else 0)
        values = codes.to(tl.float32) * tl.load(scales + block, is_held, 0.0).to(tl.float32)
        if offsets is not None:
            values += tl.load(offsets + block, is_held, 0.0).to(tl.float32)
    tl.store(out + row * width + column, values, exists)


def embed(launcher: Launcher, rows: Tensor, table: CudaMatrix, first: int) -> Tensor:
    offsets = table.arrays.offsets
    if table.form.is_float or (offsets is not None and not offsets.is_floating_point()):
        # Tables are seldom in these forms, so plain torch looks them up.
        assert table.order is None
        return embedded(table.channels, table.outputs, rows[:, TOKEN.value] - first)
    out = rows.new_empty(len(rows), table.inputs, dtype=torch.float32)
    sizes = (len(rows), first, table.outputs, table.inputs)
    launcher.run(_embed, _grid(out.numel()), rows, *table.arrays[:3], out, *sizes, table.form)
    return out


@triton.jit(do_not_specialize=["count"])
def _rotary(
    rows: tl.tensor, frequencies: tl.tensor, out: tl.tensor, count: int, pairs: int, scale: float, CHAINED: tl.constexpr
) -> None:
    follow(CHAINED)
    row, pair, exists = _places(count, pairs)
    position = tl.load(rows + row * FIELDS + POSITION, exists, 0).to(tl.float32)
    angles = position * tl.load(frequencies + pair, exists, 0.0)
    # Whole turns are taken off in float64, so that a late position's cosine is neither slow nor rough.
    turn = tl.full([], _TURN, tl.float64)
    angles = (angles.to(tl.float64) - tl.floor(angles.to(tl.float64) / turn + 0.5) * turn).to(tl.float32)
    to = out + 2 * row * pairs + pair
    tl.store(to, tl.cos(angles) * scale, exists)
    tl.store(to + pairs, tl.sin(angles) * scale, exists)


def rotary(launcher: Launcher, rows: Tensor, frequencies: Tensor, scale: float) -> Tensor:
    count, pairs = len(rows), len(frequencies)
    out = frequencies.new_empty(count, 2 * pairs)
    launcher.run(_rotary, _grid(count * pairs), rows, frequencies, out, count, pairs, float(scale))
    return out


@triton.jit(do_not_specialize=["count"])
def _activate(
    x: tl.tensor, out: tl.tensor, count: int, width: int, stride: int,
    CURVE: tl.constexpr, HAS_UPS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    follow(CHAINED)
    row, column, exists = _places(count, width)
    source = x + row * stride + column
    values = tl.load(source, exists, 0.0)
    if HAS_UPS:  # noqa: SIM108
        values = gated(values, tl.load(source + width, exists, 0.0), CURVE)
    else:
        values = activated(values, CURVE)
    tl.store(out + row * width + column, values, exists)


def activate(launcher: Launcher, x: Tensor, curve: Curve) -> Tensor:
    """`x` is float32, and may be some columns of a wider tensor."""
    out = x.new_empty(x.shape)
    launcher.run(_activate, _grid(out.numel()), x, out, *out.shape, x.stride(0), curve, False)
    return out


def gate(launcher: Launcher, gate_up: Tensor, curve: Curve, dtype: torch.dtype) -> Tensor:
    out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2, dtype=dtype)
    launcher.run(_activate, _grid(out.numel()), gate_up, out, *out.shape, gate_up.stride(0), curve, True)
    return out
