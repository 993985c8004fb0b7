"""Paged attention for prompts, decoding and trees alike, in two kernels. online_softmax.py has its arithmetic.

The first kernel reads a page table once for a tile of rows. The second finishes each row: it merges the chunks, and
for a row with private slots it does the last blocks itself, with those slots in the places of their positions.

A *lane* is one query: a row with one of the heads that share a KV head.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from saguaro.ops import rules
from saguaro.ops.cuda import online_softmax as softmax
from saguaro.ops.cuda.inputs import FIELDS, PAGES_AT, POSITION, PRIVATE_AT, SETTLED, SHARED, TILE_ROWS, Inputs
from saguaro.ops.cuda.launcher import Launcher, follow
from saguaro.ops.cuda.rope import parts_of
from saguaro.ops.reference_mixers import KvCache
from saguaro.ops.rules import Attending

_CAUSAL = tl.constexpr(rules.CAUSAL)
_LOG2_E = tl.constexpr(math.log2(math.e))
# The smallest side that tensor cores take.
_NARROW = tl.constexpr(16)
# A block has at most this many keys, and unless it is the smallest, this many bytes of them.
MAX_BLOCK = 64
_BLOCK_BYTES = 8 << 10
# A wide tile has at most this many lanes, and this many numbers in its queries.
_WIDE_LANES = 64
_WIDE_NUMBERS = 64 * 128
# Up to this many rows, the chunks are split among programs, so that a single sequence fills the GPU.
MAX_SPLIT_ROWS = 128
_MAX_SPLITS = 32
# A few for each multiprocessor of a large GPU.
_PROGRAMS = 512


@dataclass(frozen=True)
class Layout:
    """One layer's attention, as a constant of the kernels."""

    kv_heads: int
    group: int  # the heads that share a KV head
    dim: int
    padded_dim: int
    block: int  # the keys that are absorbed at once
    page_size: int
    window: int
    horizon: int  # `Attending.block`


@triton.jit
def _reach(row: tl.tensor, is_row: tl.tensor, LAYOUT: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A row sees the positions from `first` to `end`. Those below `bound` it reads with its tile."""
    position = tl.load(row + POSITION, is_row, -1)
    shared = tl.load(row + SHARED, is_row, 0)
    end = tl.maximum(position + 1, shared)
    first = tl.zeros_like(position)
    if LAYOUT.window > 0:
        first = tl.maximum(position + 1 - LAYOUT.window, 0)
    if LAYOUT.horizon != _CAUSAL:
        end = tl.where(position >= 0, tl.load(row + SETTLED, is_row, 0) + LAYOUT.horizon, 0)
    bound = tl.where(shared >= end, end, shared // LAYOUT.block * LAYOUT.block)
    return first, bound, end


@triton.jit
def _paged_slots(pages: tl.tensor, positions: tl.tensor, is_paged: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    return tl.load(pages + positions // PAGE_SIZE, is_paged, 0) * PAGE_SIZE + positions % PAGE_SIZE


@triton.jit
def _heads(memory: tl.tensor, index: tl.tensor, exists: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """Loads queries, keys or values, from an array of heads."""
    dims = tl.arange(0, LAYOUT.padded_dim)[None, :]
    return tl.load(memory + index[:, None] * LAYOUT.dim + dims, exists[:, None] & (dims < LAYOUT.dim), 0)


@triton.jit
def _cached(
    memory: tl.tensor, scales: tl.tensor, index: tl.tensor, exists: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tensor:
    """Loads keys or values. Those in int8 become float16."""
    heads = _heads(memory, index, exists, LAYOUT)
    if scales is not None:
        heads = (heads.to(tl.float32) * tl.load(scales + index, exists, 0.0)[:, None]).to(tl.float16)
    return heads


@triton.jit(do_not_specialize=["parts"])
def _attend_pages(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, key_scales: tl.tensor, value_scales: tl.tensor,
    rows: tl.tensor, tiles: tl.tensor, tables: tl.tensor,
    peaks: tl.tensor, totals: tl.tensor, sums: tl.tensor, parts: int, scale: float,
    LAYOUT: tl.constexpr, LANES: tl.constexpr, IS_SPLIT: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Stores `parts` partial results for each query.

    If it is split, those are the query's chunks. If not, they are all its whole chunks merged, and then the last.
    """
    follow(CHAINED)
    tile = tiles + 2 * tl.program_id(2)
    first_row, lane_count = tl.load(tile), tl.load(tile + 1) * LAYOUT.group
    kv_head, first_lane = tl.program_id(1) % LAYOUT.kv_heads, tl.program_id(1) // LAYOUT.kv_heads * LANES
    if first_lane < lane_count:
        lanes = first_lane + tl.arange(0, LANES)
        row, is_lane = first_row + lanes // LAYOUT.group, lanes < lane_count
        query = (row * LAYOUT.kv_heads + kv_head) * LAYOUT.group + lanes % LAYOUT.group
        own_queries = _heads(queries, query, is_lane, LAYOUT)
        first, bound, _ = _reach(rows + row * FIELDS, is_lane, LAYOUT)
        tile_end = tl.max(bound, 0)
        tile_first = tl.min(tl.where(is_lane, first, tile_end), 0)
        pages = tables + tl.load(rows + first_row * FIELDS + PAGES_AT)
        memory = peaks, totals, sums

        chunks_end = softmax.chunk_of(tl.maximum(tile_end - 1, 0)) + 1
        first_chunk = softmax.chunk_of(tile_first) + tl.program_id(0)
        for chunk in range(first_chunk, chunks_end, tl.num_programs(0)):
            start, end = softmax.chunk_start(chunk), softmax.chunk_start(chunk + 1)
            partial = softmax.empty(LANES, LAYOUT.padded_dim)
            first_block = tl.maximum(start, tile_first // LAYOUT.block * LAYOUT.block)
            for block in range(first_block, tl.minimum(end, tile_end), LAYOUT.block):
                positions = block + tl.arange(0, LAYOUT.block)
                is_held = (positions >= tile_first) & (positions < tile_end)
                slots = _paged_slots(pages, positions, is_held, LAYOUT.page_size)
                at = slots.to(tl.int64) * LAYOUT.kv_heads + kv_head
                is_visible = positions[None, :] < bound[:, None]
                if LAYOUT.window > 0:
                    is_visible &= positions[None, :] >= first[:, None]
                own_keys = _cached(keys, key_scales, at, is_held, LAYOUT)
                own_values = _cached(values, value_scales, at, is_held, LAYOUT)
                partial = softmax.absorbed(partial, own_queries, own_keys, own_values, is_visible, scale)
            is_seen = is_lane & (first < end) & (start < bound)
            if IS_SPLIT:
                softmax.store(memory, query * parts + chunk - softmax.chunk_of(first), partial, is_seen)
            else:
                # The chunks so far wait in memory, since the registers cannot hold them beside the open one.
                is_whole = end <= bound
                is_first = start <= first
                softmax.store(memory, query * parts + tl.where(is_whole & is_first, 0, 1), partial, is_seen)
                softmax.merge_next(memory, query * parts, is_seen & is_whole & ~is_first, LAYOUT.padded_dim)


@triton.jit(do_not_specialize=["parts"])
def _finish(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, key_scales: tl.tensor, value_scales: tl.tensor,
    rows: tl.tensor, tables: tl.tensor, sinks: tl.tensor,
    peaks: tl.tensor, totals: tl.tensor, sums: tl.tensor, out: tl.tensor, parts: int, scale: float,
    LAYOUT: tl.constexpr, IS_SPLIT: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    follow(CHAINED)
    row, kv_head = rows + tl.program_id(0) * FIELDS, tl.program_id(1)
    lanes = tl.program_id(2) * _NARROW + tl.arange(0, _NARROW)
    head, is_lane = kv_head * LAYOUT.group + lanes, lanes < LAYOUT.group
    query = tl.program_id(0) * LAYOUT.kv_heads * LAYOUT.group + head
    first, bound, end = _reach(row, True, LAYOUT)
    memory = peaks, totals, sums

    # The chunk in which the bound lies is still open, and those before it are whole.
    first_chunk, open_chunk = softmax.chunk_of(first), softmax.chunk_of(bound)
    whole_chunks = tl.maximum(open_chunk - first_chunk, 0)
    whole_parts = whole_chunks if IS_SPLIT else tl.minimum(whole_chunks, 1)
    open_part = whole_chunks if IS_SPLIT else 1
    has_open_part = (first_chunk <= open_chunk) & (softmax.chunk_start(open_chunk) < bound) & (first < bound)
    partial = softmax.load(memory, query * parts + open_part, is_lane & has_open_part, LAYOUT.padded_dim)
    whole = softmax.empty(_NARROW, LAYOUT.padded_dim)
    for part in range(whole_parts):
        whole = softmax.merged(whole, softmax.load(memory, query * parts + part, is_lane, LAYOUT.padded_dim))

    if bound < end:
        own_queries = _heads(queries, query, is_lane, LAYOUT)
        shared = tl.load(row + SHARED)
        pages, private = tables + tl.load(row + PAGES_AT), tables + tl.load(row + PRIVATE_AT)
        for block in tl.range(bound, end, LAYOUT.block, num_stages=1):
            if block == softmax.chunk_start(softmax.chunk_of(block)):
                whole = softmax.merged(whole, partial)
                partial = softmax.empty(_NARROW, LAYOUT.padded_dim)
            positions = block + tl.arange(0, LAYOUT.block)
            is_held, is_shared = (positions >= first) & (positions < end), positions < shared
            paged_slots = _paged_slots(pages, positions, is_held & is_shared, LAYOUT.page_size)
            private_slots = tl.load(private + positions - shared, is_held & ~is_shared, 0)
            at = tl.where(is_shared, paged_slots, private_slots).to(tl.int64) * LAYOUT.kv_heads + kv_head
            own_keys = _cached(keys, key_scales, at, is_held, LAYOUT)
            own_values = _cached(values, value_scales, at, is_held, LAYOUT)
            partial = softmax.absorbed(partial, own_queries, own_keys, own_values, is_held[None, :], scale)
    whole = softmax.merged(whole, partial)

    if sinks is not None:  # a score that has no value
        scores = tl.load(sinks + head, is_lane, 0.0) * _LOG2_E
        whole = softmax.merged(whole, (scores, tl.full([_NARROW], 1.0, tl.float32), tl.zeros_like(whole[2])))
    dims = tl.arange(0, LAYOUT.padded_dim)[None, :]
    # The peak's own weight is 1, so only a padding row has a smaller total.
    mixed = whole[2] / tl.maximum(whole[1], 0.5)[:, None]
    tl.store(out + query[:, None] * LAYOUT.dim + dims, mixed, is_lane[:, None] & (dims < LAYOUT.dim))


def attend(
    launcher: Launcher, queries: Tensor, cache: KvCache, inputs: Inputs, rule: Attending, dtype: torch.dtype
) -> Tensor:
    """From queries of [rows, heads, head_dim] and one layer's cache, [rows, heads * head_dim] in `dtype`."""
    keys, values, *scales = parts_of(cache)
    count = len(queries)
    layout = _layout(keys, queries.itemsize, rule, inputs.page_size)
    is_split = count <= MAX_SPLIT_ROWS
    parts = softmax.chunk_count(rule.window or len(keys)) if is_split else 2
    partials = [
        queries.new_empty(count * rule.heads * parts * width, dtype=torch.float32)
        for width in (1, 1, layout.padded_dim)
    ]
    scale = rule.scale * _LOG2_E.value

    tile_lanes = min(count, TILE_ROWS) * layout.group
    lanes = _NARROW.value
    if launcher.features.wide_tiles and keys.dtype != torch.float32:
        # Widening int8 takes registers too.
        numbers = _WIDE_NUMBERS // 2 if keys.dtype == torch.int8 else _WIDE_NUMBERS
        widest = min(_WIDE_LANES, numbers // layout.padded_dim)
        lanes = max(lanes, min(widest, triton.next_power_of_2(tile_lanes)))
    lane_groups = layout.kv_heads * triton.cdiv(tile_lanes, lanes)
    # A graph is captured before its tiles are known. They mostly hold a few rows each.
    splits = _PROGRAMS // max(1, lane_groups * triton.cdiv(count, 4))
    warps = 8 if layout.padded_dim > 128 else 4
    launcher.run(
        _attend_pages,
        (max(1, min(splits, parts, _MAX_SPLITS)) if is_split else 1, lane_groups, len(inputs.tiles)),
        *(queries, keys, values, *scales, inputs.rows, inputs.tiles, inputs.tables, *partials, parts, scale),
        *(layout, lanes, is_split),
        warps=warps,
        stages=_stages(layout, queries.itemsize, is_split),
    )
    out = torch.empty_like(queries, dtype=dtype)
    launcher.run(
        _finish,
        (count, layout.kv_heads, triton.cdiv(layout.group, _NARROW.value)),
        *(queries, keys, values, *scales, inputs.rows, inputs.tables, rule.sinks, *partials, out, parts, scale),
        *(layout, is_split),
        warps=warps,
    )
    return out.flatten(1)


def _layout(keys: Tensor, item_bytes: int, rule: Attending, page_size: int) -> Layout:
    _, kv_heads, dim = keys.shape
    padded_dim = max(_NARROW.value, triton.next_power_of_2(dim))
    block = max(_NARROW.value, min(MAX_BLOCK, _BLOCK_BYTES // (padded_dim * item_bytes)))
    return Layout(kv_heads, rule.heads // kv_heads, dim, padded_dim, block, page_size, rule.window, rule.block)


def _stages(layout: Layout, item_bytes: int, is_split: bool) -> int:
    """Fetching a block ahead takes two stages, since its slots have to come first."""
    if layout.block * layout.padded_dim * item_bytes > _BLOCK_BYTES:
        return 2  # shared memory has no room for more
    # Few rows mostly wait for memory, so they fetch two blocks ahead.
    return 5 if is_split else 3
