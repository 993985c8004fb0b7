"""What attention does to each row by itself: the norms of its heads, rope, and the write to the cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from saguaro.ops.cuda.arithmetic import inverse_rms
from saguaro.ops.cuda.inputs import FIELDS, POSITION, SLOT
from saguaro.ops.cuda.launcher import Launcher, follow
from saguaro.ops.reference_mixers import Int8Cache, KvCache
from saguaro.ops.rules import Attending

# Heads share a program, up to this many numbers.
_NUMBERS = 1024


@triton.jit
def _normed(
    x: tl.tensor, scale: tl.tensor, dims: tl.tensor, is_query: tl.tensor, is_value: tl.tensor,
    query_norm: tl.tensor, key_norm: tl.tensor, value_norm: tl.tensor, DIM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if query_norm is not None:
        x = tl.where(is_query, x * scale * tl.load(query_norm + dims, dims < DIM, 0.0), x)
    if key_norm is not None:
        x = tl.where(is_query | is_value, x, x * scale * tl.load(key_norm + dims, dims < DIM, 0.0))
    if value_norm is not None:
        x = tl.where(is_value, x * scale * tl.load(value_norm + dims, dims < DIM, 0.0), x)
    return x


@triton.jit(do_not_specialize=["count"])
def _rotate_and_store(
    qkv: tl.tensor, cos_sin: tl.tensor, rows: tl.tensor, queries: tl.tensor, keys: tl.tensor, values: tl.tensor,
    key_scales: tl.tensor, value_scales: tl.tensor,
    query_norm: tl.tensor, key_norm: tl.tensor, value_norm: tl.tensor, count: int, eps: float, limit: float,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr,
    GROWTH: tl.constexpr, GROWTH_PERIOD: tl.constexpr, LANES: tl.constexpr, PADDED: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """A lane is one head of one row: a query, a key or a value."""
    follow(CHAINED)
    lanes = (tl.program_id(0) * LANES + tl.arange(0, LANES)).to(tl.int64)[:, None]
    row, head = lanes // (HEADS + 2 * KV_HEADS), lanes % (HEADS + 2 * KV_HEADS)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    dims = tl.arange(0, PADDED)[None, :]
    exists = (row < count) & (dims < DIM)

    # Each of the first PAIRS dimensions of a query or a key turns with one of the next PAIRS.
    turns = exists & (dims < 2 * PAIRS) & ~is_value
    partner_dims = tl.where(dims < PAIRS, dims + PAIRS, dims - PAIRS)
    x = tl.load(qkv + lanes * DIM + dims, exists, 0.0)
    partner = tl.load(qkv + lanes * DIM + partner_dims, turns, 0.0)
    if query_norm is not None or (key_norm is not None or value_norm is not None):
        scale = inverse_rms(x, DIM, eps)
        x = _normed(x, scale, dims, is_query, is_value, query_norm, key_norm, value_norm, DIM)
        partner = _normed(partner, scale, partner_dims, is_query, is_value, query_norm, key_norm, None, DIM)
    angles = cos_sin + row * 2 * PAIRS + tl.minimum(dims, partner_dims)
    cos, sin = tl.load(angles, turns, 1.0), tl.load(angles + PAIRS, turns, 0.0)
    x = x * cos + tl.where(dims < PAIRS, -partner, partner) * sin
    if GROWTH != 0:
        periods = tl.maximum(tl.load(rows + row * FIELDS + POSITION, row < count, 0), 0) // GROWTH_PERIOD
        x = tl.where(is_query, x * (1 + GROWTH * tl.log(1 + periods.to(tl.float32))), x)
    x = tl.clamp(x, -limit, limit, tl.PropagateNan.ALL)

    if HEADS > 0:
        tl.store(queries + (row * HEADS + head) * DIM + dims, x, exists & is_query)
    if KV_HEADS > 0:
        slot = tl.load(rows + row * FIELDS + SLOT, row < count, -1).to(tl.int64)
        kv_head = slot * KV_HEADS + (head - HEADS) % KV_HEADS
        at = kv_head * DIM + dims
        is_kept = exists & (slot >= 0) & ~is_query  # a padding row has no slot
        if key_scales is not None:
            # A NaN must reach the scale.
            step = tl.max(tl.abs(x), 1, keep_dims=True) / 127 + tl.sum(0 * x, 1, keep_dims=True)
            tl.store(key_scales + kv_head, step, (slot >= 0) & ~is_query & ~is_value)
            tl.store(value_scales + kv_head, step, (slot >= 0) & is_value)
            x = tl.where(step > 0, tl.floor(x / tl.maximum(step, 1e-30) + 0.5), 0.0)
        tl.store(keys + at, x, is_kept & ~is_value)
        tl.store(values + at, x, is_kept & is_value)


def parts_of(cache: KvCache) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """The keys and values, and in int8 their scales."""
    if isinstance(cache, Int8Cache):
        return cache.codes[0], cache.codes[1], cache.scales[0], cache.scales[1]
    return cache[0], cache[1], None, None


def rotate_and_store(
    launcher: Launcher, qkv: Tensor, cos_sin: Tensor, rows: Tensor, cache: KvCache, rule: Attending
) -> Tensor:
    """Writes any keys and values to a layer's cache, and returns the queries: [rows, heads, head_dim].

    Those have the type in which attention multiplies. It is the cache's own, or float16 for int8.
    """
    keys, values, *scales = parts_of(cache)
    _, kv_heads, dim = keys.shape
    queries = keys.new_empty(len(qkv), rule.heads, dim, dtype=keys.dtype if keys.is_floating_point() else torch.float16)
    padded = triton.next_power_of_2(dim)
    lanes = max(1, _NUMBERS // padded)
    launcher.run(
        _rotate_and_store,
        (triton.cdiv(qkv.numel() // dim, lanes),),
        *(qkv, cos_sin, rows, queries, keys, values, *scales, rule.query_norm, rule.key_norm, rule.value_norm),
        *(len(qkv), float(rule.eps), torch.finfo(queries.dtype).max),
        *(rule.heads, kv_heads if rule.stores else 0, dim, cos_sin.shape[1] // 2),
        *(rule.growth, rule.growth_period, lanes, padded),
    )
    return queries
