"""Triton kernels that work on one row at a time. They compute in float32, whatever they load and store."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from saguaro.ops.cuda.inputs import FIELDS, SLOT
from saguaro.ops.rules import Attending

_GATE_BLOCK = 1024


@triton.jit
def _norm(
    x: tl.tensor, addend: tl.tensor, total: tl.tensor, weight: tl.tensor, out: tl.tensor, eps: float,
    WIDTH: tl.constexpr, ADD: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0) * WIDTH + columns
    values = tl.load(x + at, inside, 0.0).to(tl.float32)
    if ADD:
        values += tl.load(addend + at, inside, 0.0).to(tl.float32)
        tl.store(total + at, values, inside)
    scale = tl.rsqrt(tl.sum(values * values, 0) / WIDTH + eps)
    tl.store(out + at, values * scale * tl.load(weight + columns, inside, 0.0), inside)


def norm(x: Tensor, addend: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """x + addend in float32, and its RMS norm in `dtype`."""
    rows, width = x.shape
    total = x if addend is None else torch.empty_like(x, dtype=torch.float32)
    out, block = torch.empty_like(x, dtype=dtype), triton.next_power_of_2(width)
    if rows:
        pointers = (x, x if addend is None else addend, total, weight, out)
        _norm[(rows,)](*pointers, eps, width, addend is not None, block, num_warps=4 if block <= 2048 else 8)
    return total, out


@triton.jit
def _gate(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gates = tl.load(gate_up + 2 * row * WIDTH + columns, inside, 0.0).to(tl.float32)
    ups = tl.load(gate_up + (2 * row + 1) * WIDTH + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gates * tl.sigmoid(gates) * ups, inside)


def gate(gate_up: Tensor) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    if rows:
        _gate[(rows, triton.cdiv(width, _GATE_BLOCK))](gate_up, out, width, _GATE_BLOCK)
    return out


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor, cos_sin: tl.tensor, rows: tl.tensor, query_norm: tl.tensor, key_norm: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, eps: float, limit: float,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr, NORM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One head of one row: a query, a key or a value. Each of its first PAIRS dimensions turns with one of the next."""
    row, head = tl.program_id(0), tl.program_id(1)
    dims = tl.arange(0, BLOCK)
    inside, turns = dims < DIM, dims < 2 * PAIRS
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * DIM
    x = tl.load(source + dims, inside, 0.0).to(tl.float32)
    if head < HEADS + KV_HEADS:
        partners = (dims + PAIRS) % (2 * PAIRS)
        partner = tl.load(source + partners, turns, 0.0).to(tl.float32)
        if NORM:
            weights = query_norm if head < HEADS else key_norm
            scale = tl.rsqrt(tl.sum(x * x, 0) / DIM + eps)
            x *= scale * tl.load(weights + dims, inside, 0.0)
            partner *= scale * tl.load(weights + partners, turns, 0.0)
        angles = cos_sin + row * 2 * PAIRS + dims % PAIRS
        cos, sin = tl.load(angles, turns, 1.0), tl.load(angles + PAIRS, turns, 0.0)
        x = x * cos + tl.where(dims < PAIRS, -partner, partner) * sin
    slot = tl.load(rows + row * FIELDS + SLOT).to(tl.int64)
    if head < HEADS:
        to = queries + (row.to(tl.int64) * HEADS + head) * DIM
    elif head < HEADS + KV_HEADS:
        to = keys + (slot * KV_HEADS + head - HEADS) * DIM
    else:
        to = values + (slot * KV_HEADS + head - HEADS - KV_HEADS) * DIM
    kept = inside & ((head < HEADS) | (slot >= 0))  # a padding row has no slot
    tl.store(to + dims, tl.clamp(x, -limit, limit, tl.PropagateNan.ALL), kept)


def rotate_and_store(qkv: Tensor, cos_sin: Tensor, rows: Tensor, layer: Tensor, rule: Attending) -> Tensor:
    """Writes the keys and values to a layer's cache, and returns the queries in its type: [rows, heads, head_dim]."""
    _, _, kv_heads, head_dim = layer.shape
    heads = qkv.shape[1] // head_dim - 2 * kv_heads
    queries = layer.new_empty(len(qkv), heads, head_dim)
    has_norms = rule.query_norm is not None
    norms = (rule.query_norm, rule.key_norm) if has_norms else (cos_sin, cos_sin)
    _rotate_and_store[(len(qkv), heads + 2 * kv_heads)](
        *(qkv, cos_sin, rows, *norms, queries, layer[0], layer[1], rule.eps, torch.finfo(layer.dtype).max),
        *(heads, kv_heads, head_dim, cos_sin.shape[1] // 2, has_norms, triton.next_power_of_2(head_dim)),
        num_warps=1,
    )
    return queries
