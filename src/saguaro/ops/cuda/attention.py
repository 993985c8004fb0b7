"""Paged attention with branches, in two kernels and with no mask in memory.

The first reads a page table once for a tile of rows, split over the keys so that a single sequence
fills the GPU. The second joins the splits, and adds the few private slots of each branch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from saguaro.ops.cuda.inputs import FIELDS, PAGES_AT, POSITION, PRIVATE_AT, SHARED, TILE_ROWS, Inputs

_MAX_SPLITS = 16
# A few programs for each multiprocessor of a large GPU.
_PROGRAMS = 512
# The smallest side that tl.dot takes.
_SMALLEST = 16
# Stands for minus infinity as a running peak, which is subtracted from itself where no key is seen.
_NO_PEAK = tl.constexpr(-1e30)


@triton.jit(do_not_specialize=["splits"])
def _attend_pages(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, rows: tl.tensor, tiles: tl.tensor, tables: tl.tensor,
    sums: tl.tensor, peaks: tl.tensor, totals: tl.tensor, splits: int, scale: float,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    tile, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first, count = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1)
    if count > 0:
        lanes, dims = tl.arange(0, BLOCK_Q), tl.arange(0, BLOCK_D)
        row, live, in_head = first + lanes // GROUP, lanes < count * GROUP, dims[None, :] < DIM
        query = (row * KV_HEADS + kv_head) * GROUP + lanes % GROUP
        q = tl.load(queries + query[:, None] * DIM + dims[None, :], live[:, None] & in_head, 0.0)
        seen = tl.load(rows + row * FIELDS + SHARED, live, 0)
        page_size, pages = tl.load(tables), tables + tl.load(rows + first * FIELDS + PAGES_AT)
        length = tl.max(seen, 0)
        share = tl.cdiv(length, splits * BLOCK_K) * BLOCK_K

        peak, total = tl.full([BLOCK_Q], _NO_PEAK, tl.float32), tl.zeros([BLOCK_Q], tl.float32)
        mixed = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
        for start in range(split * share, tl.minimum(length, split * share + share), BLOCK_K):
            positions = start + tl.arange(0, BLOCK_K)
            written = positions < length
            slots = tl.load(pages + positions // page_size, written, 0) * page_size + positions % page_size
            at = (slots.to(tl.int64)[:, None] * KV_HEADS + kv_head) * DIM + dims[None, :]
            k = tl.load(keys + at, written[:, None] & in_head, 0.0)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
            scores = tl.where(positions[None, :] < seen[:, None], scores, float("-inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, fade = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
            v = tl.load(values + at, written[:, None] & in_head, 0.0)
            mixed = mixed * fade[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
            peak, total = higher, total * fade + tl.sum(weights, 1)

        part = query * splits + split
        tl.store(peaks + part, peak, live)
        tl.store(totals + part, total, live)
        tl.store(sums + part[:, None] * DIM + dims[None, :], mixed, live[:, None] & in_head)


@triton.jit(do_not_specialize=["splits"])
def _join(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, rows: tl.tensor, tables: tl.tensor,
    sums: tl.tensor, peaks: tl.tensor, totals: tl.tensor, out: tl.tensor, splits: int, scale: float,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    row, head = tl.program_id(0), tl.program_id(1)
    query, own = row * KV_HEADS * GROUP + head, rows + row * FIELDS
    lanes, dims = tl.arange(0, BLOCK), tl.arange(0, BLOCK_D)
    in_head, position = dims < DIM, tl.load(own + POSITION)
    parts, live = query * splits + lanes, (lanes < splits) & (position >= 0)
    their_peaks = tl.load(peaks + parts, live, _NO_PEAK)
    peak = tl.max(their_peaks, 0)
    fades = tl.exp(their_peaks - peak)
    total = tl.sum(fades * tl.load(totals + parts, live, 0.0), 0)
    their_sums = tl.load(sums + parts[:, None] * DIM + dims[None, :], live[:, None] & in_head[None, :], 0.0)
    mixed = tl.sum(fades[:, None] * their_sums, 0)

    q = tl.load(queries + query * DIM + dims, in_head, 0.0).to(tl.float32)
    count, private = position + 1 - tl.load(own + SHARED), tables + tl.load(own + PRIVATE_AT)
    for start in range(0, count, BLOCK):
        seen = start + lanes < count
        slots = tl.load(private + start + lanes, seen, 0).to(tl.int64)
        at, present = (
            (slots[:, None] * KV_HEADS + head // GROUP) * DIM + dims[None, :],
            seen[:, None] & in_head[None, :],
        )
        scores = tl.sum(q[None, :] * tl.load(keys + at, present, 0.0).to(tl.float32), 1) * scale
        scores = tl.where(seen, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 0))
        weights, fade = tl.exp(scores - higher), tl.exp(peak - higher)
        mixed = mixed * fade + tl.sum(weights[:, None] * tl.load(values + at, present, 0.0).to(tl.float32), 0)
        peak, total = higher, total * fade + tl.sum(weights, 0)
    # The peak's own weight is 1, so only a padding row has a smaller total.
    tl.store(out + query * DIM + dims, mixed / tl.maximum(total, 0.5), in_head)


def attend(queries: Tensor, layer: Tensor, inputs: Inputs, scale: float, dtype: torch.dtype) -> Tensor:
    """From queries of [rows, heads, head_dim] and one layer's cache, [rows, heads * head_dim] in `dtype`."""
    keys, values = layer
    out = torch.empty_like(queries, dtype=dtype)
    if len(inputs.tiles):
        _attend_paged(queries, keys, values, inputs, scale, out)
    for rows, slots in inputs.prompts:
        q, k, v = (x.transpose(0, 1)[None] for x in (queries[rows], keys[slots], values[slots]))
        if q.dtype == torch.float32:  # the one kernel for it that keeps no scores in memory has no grouped heads
            k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        causal = causal_lower_right(q.shape[2], k.shape[2])
        mixed = scaled_dot_product_attention(q, k, v, causal, scale=scale, enable_gqa=k.shape[1] < q.shape[1])
        out[rows] = mixed[0].transpose(0, 1)
    return out.flatten(1)


def _attend_paged(queries: Tensor, keys: Tensor, values: Tensor, inputs: Inputs, scale: float, out: Tensor) -> None:
    count, (_, heads, dim), kv_heads = len(inputs.tiles), queries.shape, keys.shape[1]
    # A graph is captured before its tiles are known. They mostly hold a few rows each.
    splits = max(1, min(_MAX_SPLITS, _PROGRAMS // (kv_heads * triton.cdiv(count, 4))))
    parts = [out.new_empty(count * heads * splits * width, dtype=torch.float32) for width in (dim, 1, 1)]
    shape = (splits, scale, kv_heads, heads // kv_heads, dim)
    block_q, block_d = (max(_SMALLEST, triton.next_power_of_2(n)) for n in (TILE_ROWS * heads // kv_heads, dim))
    block_k = 128 // keys.itemsize  # float32 keys would otherwise overflow shared memory
    _attend_pages[(count, kv_heads, splits)](
        queries, keys, values, inputs.rows, inputs.tiles, inputs.tables, *parts, *shape, block_q, block_k, block_d
    )
    _join[(count, heads)](queries, keys, values, inputs.rows, inputs.tables, *parts, out, *shape, _MAX_SPLITS, block_d)
