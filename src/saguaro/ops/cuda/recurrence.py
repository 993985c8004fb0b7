"""The convolution and the delta net. ops/reference_mixers.py defines both.

A program takes one sequence's rows in order, since each may need the one before. Verified rows go into the state,
and the others into the log.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from saguaro.kv import batch as columns
from saguaro.ops.cuda.inputs import FIELDS, PAGES_AT, POSITION, PRIVATE_AT, SAVE, SETTLED, SHARED, SLOT, STATE, Inputs
from saguaro.ops.reference_mixers import Memory
from saguaro.ops.rules import DeltaRule
from saguaro.ops.transfers import upload

_CHANNELS = 256
# Values that share a tile of a head's state, which stays in registers.
_VALUES = 16


def links_of(inputs: Inputs) -> Tensor:
    """[rows, 2]: the row itself if it is its sequence's first, and its sequence's next row. None is -1."""
    states, is_real = inputs.rows[:, columns.STATE], inputs.rows[:, columns.POSITION] >= 0
    follows = ((states[:, None] == states) & is_real & is_real[:, None]).triu(1)
    first = torch.where(is_real & ~follows.any(0), torch.arange(len(states), device=states.device), -1)
    following = torch.where(follows.any(1), follows.int().argmax(1), -1)
    return torch.stack([first, following], 1)


@triton.jit
def _slot_at(own: tl.tensor, tables: tl.tensor, position: tl.tensor) -> tl.tensor:
    shared, page_size = tl.load(own + SHARED), tl.load(tables)
    private = tl.load(tables + tl.load(own + PRIVATE_AT) + position - shared, position >= shared, 0)
    page = tl.load(tables + tl.load(own + PAGES_AT) + position // page_size, position < shared, 0)
    return tl.where(position >= shared, private, page * page_size + position % page_size).to(tl.int64)


@triton.jit
def _convolve(
    x: tl.tensor, rows: tl.tensor, tables: tl.tensor, links: tl.tensor, states: tl.tensor, logs: tl.tensor,
    taps: tl.tensor, out: tl.tensor, STRIDE: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channels < WIDTH
    row = tl.load(links + 2 * tl.program_id(0))
    while row >= 0:
        own = rows + row * FIELDS
        position, settled, save = tl.load(own + POSITION), tl.load(own + SETTLED), tl.load(own + SAVE)
        state = states + tl.load(own + STATE).to(tl.int64) * TAPS * WIDTH + channels
        newest = tl.load(x + row * STRIDE + channels, inside, 0.0).to(tl.float32)
        total = newest * tl.load(taps + (TAPS - 1) * WIDTH + channels, inside, 0.0)
        for earlier in range(tl.maximum(0, position + 1 - TAPS), position):
            if earlier < settled:
                value = tl.load(state + earlier % TAPS * WIDTH, inside, 0.0)
            else:
                value = tl.load(logs + _slot_at(own, tables, earlier) * WIDTH + channels, inside, 0.0)
            total += value * tl.load(taps + (TAPS - 1 - position + earlier) * WIDTH + channels, inside, 0.0)
        tl.store(out + row * WIDTH + channels, total, inside)
        if position < settled:
            tl.store(state + position % TAPS * WIDTH, newest, inside)
        else:
            tl.store(logs + tl.load(own + SLOT).to(tl.int64) * WIDTH + channels, newest, inside)
        tl.debug_barrier()
        if save >= 0:
            saved = states + save.to(tl.int64) * TAPS * WIDTH + channels
            for tap in range(TAPS):
                tl.store(saved + tap * WIDTH, tl.load(state + tap * WIDTH, inside, 0.0), inside)
        row = tl.load(links + 2 * row + 1)


def convolve(x: Tensor, inputs: Inputs, links: Tensor, memory: Memory, taps: Tensor) -> Tensor:
    """Of the first columns of `x`, in float32."""
    _, tap_count, width = memory.inputs.shape
    out = x.new_zeros(len(x), width, dtype=torch.float32)  # a padding row is never written
    _convolve[(len(x), triton.cdiv(width, _CHANNELS))](
        *(x, inputs.rows, inputs.tables, links, memory.inputs, memory.logged_inputs, taps, out),
        *(x.stride(0), width, tap_count, _CHANNELS),
    )
    return out


@triton.jit
def _stepped(
    matrix: tl.tensor, entry: tl.tensor, keys: tl.tensor, values: tl.tensor, KEYS: tl.constexpr, VALUES: tl.constexpr
) -> tl.tensor:
    """A log's entry has a key, a correction of the values and a decay."""
    key, correction = tl.load(entry + keys, keys < KEYS, 0.0), tl.load(entry + KEYS + values, values < VALUES, 0.0)
    return matrix * tl.load(entry + KEYS + VALUES) + key[:, None] * correction[None, :]


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 0) + 1e-6)


@triton.jit
def _delta_net(
    convolved: tl.tensor, sizes: tl.tensor, decays: tl.tensor, rows: tl.tensor, tables: tl.tensor, links: tl.tensor,
    states: tl.tensor, logs: tl.tensor, out: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, IS_TILED: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
) -> None:  # fmt: skip
    row, head = tl.load(links + 2 * tl.program_id(0)), tl.program_id(1)
    if row >= 0:
        keys, values = tl.arange(0, BLOCK_K), tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)
        is_key, is_value = keys < KEYS, values < VALUES
        tile, in_tile = (head * KEYS + keys[:, None]) * VALUES + values[None, :], is_key[:, None] & is_value[None, :]
        state = states + tl.load(rows + row * FIELDS + STATE).to(tl.int64) * HEADS * KEYS * VALUES
        verified = tl.load(state + tile, in_tile, 0.0)
        key_head = head % KEY_HEADS if IS_TILED else head // (HEADS // KEY_HEADS)
        while row >= 0:
            own, source = rows + row * FIELDS, convolved + row * (2 * KEY_HEADS * KEYS + HEADS * VALUES)
            position, settled, save = tl.load(own + POSITION), tl.load(own + SETTLED), tl.load(own + SAVE)
            query = _unit(tl.load(source + key_head * KEYS + keys, is_key, 0.0)) * KEYS**-0.5
            key = _unit(tl.load(source + (KEY_HEADS + key_head) * KEYS + keys, is_key, 0.0))
            value = tl.load(source + 2 * KEY_HEADS * KEYS + head * VALUES + values, is_value, 0.0)
            size, decay = tl.load(sizes + row * HEADS + head), tl.load(decays + row * HEADS + head)

            verified = tl.where(position == 0, 0.0, verified)
            matrix = verified
            for ancestor in range(settled, position):
                logged = logs + (_slot_at(own, tables, ancestor) * HEADS + head) * (KEYS + VALUES + 1)
                matrix = _stepped(matrix, logged, keys, values, KEYS, VALUES)
            correction = size * (value - decay * tl.sum(key[:, None] * matrix, 0))
            matrix = matrix * decay + key[:, None] * correction[None, :]
            tl.store(out + (row * HEADS + head) * VALUES + values, tl.sum(query[:, None] * matrix, 0), is_value)

            if position < settled:
                verified = matrix
            else:
                # Every tile writes the same key and decay, so that none has to wait for another.
                entry = logs + (tl.load(own + SLOT).to(tl.int64) * HEADS + head) * (KEYS + VALUES + 1)
                tl.store(entry + keys, key, is_key)
                tl.store(entry + KEYS + values, correction, is_value)
                tl.store(entry + KEYS + VALUES, decay)
                tl.debug_barrier()
            if save >= 0:
                tl.store(states + save.to(tl.int64) * HEADS * KEYS * VALUES + tile, matrix, in_tile)
            row = tl.load(links + 2 * row + 1)
        tl.store(state + tile, verified, in_tile)


def delta_net(x: Tensor, inputs: Inputs, links: Tensor, memory: Memory, rule: DeltaRule) -> tuple[Tensor, Tensor]:
    """Each head's output before its norm, and the output gates."""
    _, heads, key_dim, value_dim = memory.matrices.shape
    _, gates, sizes, times = x.split([memory.inputs.shape[2], heads * value_dim, heads, heads], 1)
    convolved = torch.nn.functional.silu(convolve(x, inputs, links, memory, rule.taps))
    decays = (rule.rates * torch.nn.functional.softplus(times.float() + rule.step_bias)).exp()
    out = convolved.new_zeros(len(x), heads * value_dim)
    _delta_net[(len(x), heads, triton.cdiv(value_dim, _VALUES))](
        *(convolved, sizes.float().sigmoid().contiguous(), decays.contiguous(), inputs.rows, inputs.tables, links),
        *(memory.matrices, memory.logged_steps, out),
        *(heads, rule.key_heads, key_dim, value_dim, rule.is_tiled, triton.next_power_of_2(key_dim), _VALUES),
    )
    return out, gates


@triton.jit(do_not_specialize=["count"])
def _fold(
    state: tl.tensor, logs: tl.tensor, slots: tl.tensor, count: int,
    HEADS: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
) -> None:  # fmt: skip
    head, keys, values = tl.program_id(0), tl.arange(0, BLOCK_K), tl.program_id(1) * BLOCK_V + tl.arange(0, BLOCK_V)
    tile = state + (head * KEYS + keys[:, None]) * VALUES + values[None, :]
    in_tile = (keys < KEYS)[:, None] & (values < VALUES)[None, :]
    matrix = tl.load(tile, in_tile, 0.0)
    for index in range(count):
        entry = logs + (tl.load(slots + index) * HEADS + head) * (KEYS + VALUES + 1)
        matrix = _stepped(matrix, entry, keys, values, KEYS, VALUES)
    tl.store(tile, matrix, in_tile)


def fold(memories: Sequence[Memory], state: int, position: int, slots: Sequence[int]) -> None:
    path = upload(np.array([slots, range(position, position + len(slots))], np.int64), memories[0].inputs.device)
    for memory in memories:
        tap_count, (_, heads, key_dim, value_dim) = memory.inputs.shape[1], memory.matrices.shape
        last_slots, last_positions = path[:, -tap_count:]
        memory.inputs[state].index_copy_(0, last_positions % tap_count, memory.logged_inputs[last_slots])
        if heads:
            _fold[(heads, triton.cdiv(value_dim, _VALUES))](
                *(memory.matrices[state], memory.logged_steps, path, len(slots)),
                *(heads, key_dim, value_dim, triton.next_power_of_2(key_dim), _VALUES),
            )
