"""Multiplies rows by a matrix, and may apply a gate to the result.

Each output has one float32 accumulator, which takes the inputs in an order that the matrix alone decides. The weights
are the left operand, so that they fill the long side of the tensor cores however few the rows are.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from saguaro.ops import blocks
from saguaro.ops.cuda import matrices
from saguaro.ops.cuda.arithmetic import Curve, gated
from saguaro.ops.cuda.launcher import Launcher, follow
from saguaro.ops.cuda.matrices import CudaMatrix
from saguaro.ops.cuda.tiles import Tile

SLAB = tl.constexpr(blocks.SLAB)
PLACES = tl.constexpr(matrices.PLACES)
ZERO_POINT = tl.constexpr(matrices.ZERO_POINT)

# While the last kernel ends, a chained product fetches this much into L2: what the bus carries in a few microseconds.
_PREFETCH_BYTES = 8 << 20
_LINE_BYTES = tl.constexpr(128)
_MAX_PREFETCH_LINES = tl.constexpr(16)

# As a bfloat16, 0x4300 | code is 128 + code. Adding -136 (0xc308) or -128 (0xc300) leaves its signed or unsigned value.
_UNPACK_PAIR = tl.constexpr(
    tuple(
        f"{{ .reg .b32 codes, one, minus; shr.u32 codes, $1, {4 * place}; "
        "lop3.b32 codes, codes, 0x000f000f, 0x43004300, 0xea; "
        f"mov.b32 one, 0x3f803f80; mov.b32 minus, {minus}; fma.rn.bf16x2 $0, codes, one, minus; }}"
        for minus in ("0xc308c308", "0xc300c300")
        for place in range(matrices.PLACES)
    )
)


@triton.jit
def tile_channels(block: tl.tensor, outputs: int, CURVE: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A tile's channels, and which of them exist. With a gate, half are gates and the others their ups."""
    lanes = tl.arange(0, WIDTH)
    if CURVE is None:
        channels = block * WIDTH + lanes
        exists = channels < outputs
    else:
        units = block * (WIDTH // 2) + lanes % (WIDTH // 2)
        channels = units + lanes // (WIDTH // 2) * (outputs // 2)
        exists = units < outputs // 2
    return channels, exists


@triton.jit
def _prefetch(
    weights: tl.tensor, channels: tl.tensor, outputs: int, inputs: int, lines: int, FORM: tl.constexpr
) -> None:
    """Asks for the first `lines` cache lines of each channel."""
    line = tl.minimum(tl.arange(0, _MAX_PREFETCH_LINES), lines - 1)[None, :]
    channel = channels.to(tl.int64)[:, None]
    item_bits: tl.constexpr = weights.dtype.element_ty.primitive_bitwidth
    if FORM.bits == 0:
        at = channel * inputs + line * (8 * _LINE_BYTES // item_bits)
    else:
        at = (line * outputs + channel) * (SLAB * FORM.bits // item_bits)
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [weights + at], dtype=tl.int32, is_pure=False, pack=1
    )


@triton.jit
def _as_float(codes: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """As `_as_float` in matrices.py. Ampere has no instruction for it."""
    wide = codes.to(tl.int16)
    if BITS == 8:
        values = (wide << 7 & ~0x4000).to(tl.float16, bitcast=True) * 256.0
    else:
        values = ((wide & 8) << 12 | (wide & 7) << 9).to(tl.float16, bitcast=True) * 32768.0
    return values


@triton.jit
def _per_code(
    numbers: tl.tensor, at: tl.tensor, exists: tl.tensor,
    WIDTH: tl.constexpr, BLOCKS: tl.constexpr, DTYPE: tl.constexpr, IS_FLOAT8: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[channels, WIDTH]: the scales or offsets of a slab, each repeated for the codes or words of its block."""
    own = tl.load(numbers + at * BLOCKS + tl.arange(0, BLOCKS)[None, :], exists, 0)
    if IS_FLOAT8:
        own = _as_float(own, 8)
    own = own.to(tl.float32).to(DTYPE)
    return tl.reshape(tl.broadcast_to(own[:, :, None], [at.shape[0], BLOCKS, WIDTH // BLOCKS]), [at.shape[0], WIDTH])


@triton.jit
def _unpacked(
    words: tl.tensor, PLACE: tl.constexpr, IS_SIGNED: tl.constexpr, DTYPE: tl.constexpr, PAIRED: tl.constexpr
) -> tl.tensor:
    """The value of the code in one place of each word."""
    if PAIRED and tl.bfloat16 == DTYPE:
        assembly: tl.constexpr = _UNPACK_PAIR[PLACE if IS_SIGNED else PLACES + PLACE]
        values = tl.inline_asm_elementwise(assembly, "=r,r", [words], dtype=tl.bfloat16, is_pure=True, pack=2)
    else:
        values = ((words >> 4 * PLACE & 15) - (ZERO_POINT if IS_SIGNED else 0)).to(tl.float32).to(DTYPE)
    return values


@triton.jit
def _accumulate(
    sums: tl.tensor, weights: tl.tensor, rows: tl.tensor, is_row: tl.tensor, columns: tl.tensor, inputs: int
) -> tl.tensor:
    values = tl.load(rows[:, None] + columns[None, :], is_row[:, None] & (columns < inputs)[None, :], 0.0)
    return tl.dot(weights, tl.trans(values), sums, input_precision="ieee")


@triton.jit
def _accumulate_slab(
    sums: tl.tensor, rows: tl.tensor, is_row: tl.tensor, codes: tl.tensor, scales: tl.tensor, offsets: tl.tensor,
    slab: tl.tensor, channels: tl.tensor, is_channel: tl.tensor, outputs: int, inputs: int,
    FORM: tl.constexpr, PAIRED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    dtype: tl.constexpr = rows.dtype.element_ty
    width: tl.constexpr = SLAB if FORM.bits == 8 else SLAB // PLACES
    # Words of 4 bits are scaled in the rows' own type, which takes half the instructions and adds about 1% to the
    # variance of their rounding. For 8 bits it would add as much again.
    scaling_dtype: tl.constexpr = tl.float32 if FORM.bits == 8 else dtype
    quarter: tl.constexpr = FORM.block // PLACES
    lanes = tl.arange(0, width)
    at = (slab * outputs + channels).to(tl.int64)[:, None]
    exists = (is_channel & (slab * SLAB < inputs))[:, None]
    stored = tl.load(codes + at * width + lanes[None, :], exists, 0)
    scale = _per_code(scales, at, exists, width, SLAB // FORM.block, scaling_dtype, scales.dtype.element_ty == tl.int8)
    if offsets is not None:
        offset = _per_code(offsets, at, exists, width, SLAB // FORM.block, scaling_dtype, False)
    for place in tl.static_range(SLAB // width):
        if FORM.bits == 8:
            weights = (_as_float(stored, 8) if FORM.is_float else stored).to(tl.float32)
            columns = lanes
        else:
            if FORM.is_float:
                weights = _as_float(stored >> 4 * place, 4).to(dtype)
            else:
                weights = _unpacked(stored, place, offsets is None, dtype, PAIRED)
            columns = lanes // quarter * FORM.block + place * quarter + lanes % quarter
            columns = tl.max_contiguous(tl.multiple_of(columns, quarter), quarter)
        if offsets is None:
            weights *= scale
        elif offsets.dtype.element_ty == tl.int8:
            weights = (weights - offset) * scale
        else:
            weights = weights * scale + offset
        sums = _accumulate(sums, weights.to(dtype), rows, is_row, slab * SLAB + columns, inputs)
    return sums


@triton.jit
def multiply_tile(
    x: tl.tensor, out: tl.tensor, sources: tl.tensor, destinations: tl.tensor, is_row: tl.tensor,
    weights: tl.tensor, scales: tl.tensor, offsets: tl.tensor, channel_scales: tl.tensor, bias: tl.tensor,
    block: tl.tensor, outputs: int, inputs: int,
    FORM: tl.constexpr, CURVE: tl.constexpr, TILE: tl.constexpr, PAIRED: tl.constexpr,
) -> None:  # fmt: skip
    """Multiplies the `sources` rows of x by one block of channels, into the `destinations` rows of out."""
    channels, is_channel = tile_channels(block, outputs, CURVE, TILE.channels)
    rows = x + sources.to(tl.int64) * inputs
    sums = tl.full([TILE.channels, TILE.rows], 0.0, tl.float32)
    for step in range(tl.cdiv(inputs, TILE.inputs)):
        if FORM.bits == 0:
            columns = step * TILE.inputs + tl.arange(0, TILE.inputs)
            at = channels.to(tl.int64)[:, None] * inputs + columns[None, :]
            part = tl.load(weights + at, is_channel[:, None] & (columns < inputs)[None, :], 0.0)
            sums = _accumulate(sums, part, rows, is_row, columns, inputs)
        else:
            for own in tl.static_range(TILE.inputs // SLAB):
                slab = step * (TILE.inputs // SLAB) + own
                sums = _accumulate_slab(
                    sums, rows, is_row, weights, scales, offsets, slab, channels, is_channel, outputs, inputs,
                    FORM, PAIRED,
                )  # fmt: skip
    if channel_scales is not None:
        sums *= tl.load(channel_scales + channels, is_channel, 0.0)[:, None]
    if bias is not None:
        sums += tl.load(bias + channels, is_channel, 0.0)[:, None]

    if CURVE is None:
        results, width = tl.trans(sums), outputs
    else:
        halves = tl.reshape(sums, [2, TILE.channels // 2, TILE.rows])
        gates, ups = tl.split(tl.permute(halves, 2, 1, 0))
        results, width = gated(gates, ups, CURVE), outputs // 2
    units = block * results.shape[1] + tl.arange(0, results.shape[1])
    to = out + destinations.to(tl.int64)[:, None] * width + units[None, :]
    tl.store(to, results, is_row[:, None] & (units < width)[None, :])


@triton.jit(do_not_specialize=["count", "prefetch_lines"])
def _product(
    x: tl.tensor, out: tl.tensor, weights: tl.tensor, scales: tl.tensor, offsets: tl.tensor,
    channel_scales: tl.tensor, bias: tl.tensor, count: int, outputs: int, inputs: int, prefetch_lines: int,
    FORM: tl.constexpr, CURVE: tl.constexpr, TILE: tl.constexpr, PAIRED: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    block = tl.program_id(1)
    if CHAINED:
        channels, is_channel = tile_channels(block, outputs, CURVE, TILE.channels)
        _prefetch(weights, tl.where(is_channel, channels, 0), outputs, inputs, prefetch_lines, FORM)
    follow(CHAINED)
    rows = tl.program_id(0) * TILE.rows + tl.arange(0, TILE.rows)
    multiply_tile(
        x, out, rows, rows, rows < count, weights, scales, offsets, channel_scales, bias, block, outputs, inputs,
        FORM, CURVE, TILE, PAIRED,
    )  # fmt: skip


def multiply(launcher: Launcher, x: Tensor, matrix: CudaMatrix, curve: Curve | None, tile: Tile) -> Tensor:
    """`x` is contiguous, in stored order. The result is float32, but a gate's has the type of `x`."""
    out = new_result(x, len(x), matrix, curve)
    launcher.run(
        _product,
        (triton.cdiv(len(x), tile.rows), triton.cdiv(matrix.outputs, tile.channels)),
        *(x, out, *matrix.arrays),
        *(len(x), matrix.outputs, matrix.inputs, _prefetch_lines(matrix)),
        *(matrix.form, curve, tile, unpacks_pairs(launcher, matrix)),
        warps=tile.warps,
        stages=tile.stages,
    )
    return out


def new_result(x: Tensor, rows: int, matrix: CudaMatrix, curve: Curve | None) -> Tensor:
    if curve is None:
        return x.new_empty(rows, matrix.outputs, dtype=torch.float32)
    return x.new_empty(rows, matrix.outputs // 2)


def unpacks_pairs(launcher: Launcher, matrix: CudaMatrix) -> bool:
    return launcher.features.paired_unpacking and matrix.form.bits == 4 and not matrix.form.is_float


def _prefetch_lines(matrix: CudaMatrix) -> int:
    weights = matrix.arrays.weights
    # A quantised channel has one line, or half of one, in each slab.
    available = len(weights) if matrix.form.bits else matrix.inputs * weights.itemsize // _LINE_BYTES.value
    return max(1, min(available, _PREFETCH_BYTES // (matrix.outputs * _LINE_BYTES.value)))
