"""The arithmetic of attention, in an order that only the positions of the keys decide.

Keys go in *blocks* and *chunks* by their absolute position. A chunk absorbs its blocks in order, and the chunks merge
in order. A block or a chunk that a query cannot see changes none of its bits. So it does not matter which program
does a chunk, or which other queries share its tile.

A *partial* result is a tuple, with an entry for each query: the highest score, the sum of the weights relative to
that, and the weighted sum of the values.
"""

import triton
import triton.language as tl

from saguaro.ops.cuda.arithmetic import ordered_sum

# The first 16 chunks have this length. After them it doubles every 8 chunks, so that a long context needs few.
CHUNK = tl.constexpr(256)
_CHUNKS_OF_A_LENGTH = tl.constexpr(8)
# The dimensions that `merge_next` takes at a time. More would not fit the registers.
_STRIP = tl.constexpr(16)
# Stands for minus infinity as a peak, which is subtracted from itself where no key is seen.
_NO_PEAK = tl.constexpr(-1e30)
# Every float16 up to 1 is a whole multiple of one over this.
_FLOAT16_STEPS = tl.constexpr(2.0**24)

# Annotations quote it, since Triton takes any name in a kernel for something that it has to compile.
Partial = tuple[tl.tensor, tl.tensor, tl.tensor]


def chunk_count(positions: int) -> int:
    """No run of that many positions touches more chunks."""
    each: int = _CHUNKS_OF_A_LENGTH.value
    chunk: int = CHUNK.value
    doublings = (positions // (2 * each * chunk)).bit_length()
    # The most are touched from position 0, where chunks are shortest, but for a broken one at each end.
    return each * doublings + (positions >> doublings) // chunk + 2


@triton.jit
def chunk_of(position: tl.tensor) -> tl.tensor:
    # The bit length of a whole number is in the exponent of its float.
    as_float = tl.cast(position // (2 * _CHUNKS_OF_A_LENGTH * CHUNK), tl.float32)
    doublings = tl.maximum((as_float.to(tl.int32, bitcast=True) >> 23) - 126, 0)
    return doublings * _CHUNKS_OF_A_LENGTH + (position >> doublings) // CHUNK


@triton.jit
def chunk_start(chunk: tl.tensor) -> tl.tensor:
    doublings = tl.maximum(chunk // _CHUNKS_OF_A_LENGTH - 1, 0)
    return (chunk - doublings * _CHUNKS_OF_A_LENGTH) * CHUNK << doublings


@triton.jit
def empty(LANES: tl.constexpr, WIDTH: tl.constexpr) -> "Partial":
    return tl.full([LANES], _NO_PEAK, tl.float32), tl.zeros([LANES], tl.float32), tl.zeros([LANES, WIDTH], tl.float32)


@triton.jit
def absorbed(
    partial: "Partial", queries: tl.tensor, keys: tl.tensor, values: tl.tensor, is_visible: tl.tensor, scale: float
) -> "Partial":
    """Takes in one block of keys. Scores are to the base 2."""
    peak, total, mixed = partial
    scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
    scores = tl.where(is_visible, scores, float("-inf"))
    higher = tl.maximum(peak, tl.max(scores, 1))
    weights = tl.exp2(scores - higher[:, None]).to(values.dtype)
    if values.dtype == tl.float16:  # as integers their sum is exact, and so the same in any order
        added = tl.sum((weights.to(tl.float32) * _FLOAT16_STEPS).to(tl.int32), 1).to(tl.float32) * (1 / _FLOAT16_STEPS)
    else:
        added = ordered_sum(weights)
    fade = tl.exp2(peak - higher)
    return higher, total * fade + added, tl.dot(weights, values, mixed * fade[:, None], input_precision="ieee")


@triton.jit
def merged(earlier: "Partial", later: "Partial") -> "Partial":
    peak = tl.maximum(earlier[0], later[0])
    earlier_share, later_share = tl.exp2(earlier[0] - peak), tl.exp2(later[0] - peak)
    total = earlier[1] * earlier_share + later[1] * later_share
    return peak, total, earlier[2] * earlier_share[:, None] + later[2] * later_share[:, None]


@triton.jit
def store(memory: "Partial", at: tl.tensor, partial: "Partial", is_stored: tl.tensor) -> None:
    width: tl.constexpr = partial[2].shape[1]
    tl.store(memory[0] + at, partial[0], is_stored)
    tl.store(memory[1] + at, partial[1], is_stored)
    tl.store(memory[2] + at[:, None] * width + tl.arange(0, width)[None, :], partial[2], is_stored[:, None])


@triton.jit
def load(memory: "Partial", at: tl.tensor, is_stored: tl.tensor, WIDTH: tl.constexpr) -> "Partial":
    mixed = tl.load(memory[2] + at[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], is_stored[:, None], 0.0)
    return tl.load(memory[0] + at, is_stored, _NO_PEAK), tl.load(memory[1] + at, is_stored, 0.0), mixed


@triton.jit
def merge_next(memory: "Partial", at: tl.tensor, is_due: tl.tensor, WIDTH: tl.constexpr) -> None:
    """Merges into each stored partial result the one after it, a strip of dimensions at a time."""
    peaks, totals, sums = memory
    tl.debug_barrier()
    earlier = tl.load(peaks + at, is_due, _NO_PEAK), tl.load(totals + at, is_due, 0.0)
    later = tl.load(peaks + at + 1, is_due, _NO_PEAK), tl.load(totals + at + 1, is_due, 0.0)
    tl.debug_barrier()
    for start in tl.range(0, WIDTH, _STRIP, num_stages=1):
        own = sums + at[:, None] * WIDTH + start + tl.arange(0, _STRIP)[None, :]
        earlier_sums, later_sums = tl.load(own, is_due[:, None], 0.0), tl.load(own + WIDTH, is_due[:, None], 0.0)
        peak, total, mixed = merged((earlier[0], earlier[1], earlier_sums), (later[0], later[1], later_sums))
        tl.store(peaks + at, peak, is_due)
        tl.store(totals + at, total, is_due)
        tl.store(own, mixed, is_due[:, None])
    tl.debug_barrier()
