"""The convolution and the delta net. ops/reference_mixers.py defines both.

A program takes one sequence's rows in order, since each may need the one before. Verified rows go into the state,
and the others into the log. A row does the same operations whichever of the two holds its past.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from saguaro.kv import batch as columns
from saguaro.ops.cuda.arithmetic import sigmoid
from saguaro.ops.cuda.inputs import FIELDS, PAGES_AT, POSITION, PRIVATE_AT, SAVE, SETTLED, SHARED, SLOT, STATE, Inputs
from saguaro.ops.cuda.launcher import Launcher, follow
from saguaro.ops.reference_mixers import Memory
from saguaro.ops.rules import DeltaRule
from saguaro.ops.transfers import upload

_CHANNELS = 256
# Values that share a tile of a head's state, which stays in registers.
_VALUES = 16


def links_of(inputs: Inputs) -> Tensor:
    """[rows, 2]: the row itself if it is its sequence's first, and its sequence's next row. None is -1."""
    states = inputs.rows[:, columns.STATE]
    is_real = inputs.rows[:, columns.POSITION] >= 0
    follows = ((states[:, None] == states) & is_real & is_real[:, None]).triu(1)
    first = torch.where(is_real & ~follows.any(0), torch.arange(len(states), device=states.device), -1)
    following = torch.where(follows.any(1), follows.int().argmax(1), -1)
    return torch.stack([first, following], 1)


@triton.jit
def _slot_at(own: tl.tensor, tables: tl.tensor, position: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    """The slot in which a row sees a position."""
    shared = tl.load(own + SHARED)
    private = tl.load(tables + tl.load(own + PRIVATE_AT) + position - shared, position >= shared, 0)
    page = tl.load(tables + tl.load(own + PAGES_AT) + position // PAGE_SIZE, position < shared, 0)
    return tl.where(position >= shared, private, page * PAGE_SIZE + position % PAGE_SIZE).to(tl.int64)


@triton.jit
def _convolve(
    x: tl.tensor, rows: tl.tensor, tables: tl.tensor, links: tl.tensor, states: tl.tensor, logs: tl.tensor,
    taps: tl.tensor, bias: tl.tensor, out: tl.tensor, STRIDE: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr,
    PAGE_SIZE: tl.constexpr, CHANNELS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    follow(CHAINED)
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    inside = channels < WIDTH
    row = tl.load(links + 2 * tl.program_id(0))
    while row >= 0:
        own = rows + row * FIELDS
        position, settled, save = tl.load(own + POSITION), tl.load(own + SETTLED), tl.load(own + SAVE)
        state = states + tl.load(own + STATE).to(tl.int64) * TAPS * WIDTH + channels
        newest = tl.load(x + row * STRIDE + channels, inside, 0.0)
        total = newest * tl.load(taps + (TAPS - 1) * WIDTH + channels, inside, 0.0)
        for earlier in range(tl.maximum(0, position + 1 - TAPS), position):
            if earlier < settled:
                value = tl.load(state + earlier % TAPS * WIDTH, inside, 0.0)
            else:
                value = tl.load(logs + _slot_at(own, tables, earlier, PAGE_SIZE) * WIDTH + channels, inside, 0.0)
            total += value * tl.load(taps + (TAPS - 1 - position + earlier) * WIDTH + channels, inside, 0.0)
        if bias is not None:
            total += tl.load(bias + channels, inside, 0.0)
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


def convolve(
    launcher: Launcher, x: Tensor, inputs: Inputs, links: Tensor, memory: Memory, taps: Tensor, bias: Tensor | None
) -> Tensor:
    """Of the first columns of `x`."""
    _, tap_count, width = memory.inputs.shape
    out = x.new_zeros(len(x), width)  # a padding row is never written
    launcher.run(
        _convolve,
        (len(x), triton.cdiv(width, _CHANNELS)),
        *(x, inputs.rows, inputs.tables, links, memory.inputs, memory.logged_inputs, taps, bias, out),
        *(x.stride(0), width, tap_count, inputs.page_size, _CHANNELS),
    )
    return out


@triton.jit
def _stepped(
    matrix: tl.tensor, entry: tl.tensor, keys: tl.tensor, values: tl.tensor, KEYS: tl.constexpr, VALUES: tl.constexpr
) -> tl.tensor:
    """A log's entry has a key, a correction of the values and a decay."""
    key = tl.load(entry + keys, keys < KEYS, 0.0)
    correction = tl.load(entry + KEYS + values, values < VALUES, 0.0)
    return matrix * tl.load(entry + KEYS + VALUES) + key[:, None] * correction[None, :]


@triton.jit
def _silu_of(pointers: tl.tensor, exists: tl.tensor) -> tl.tensor:
    x = tl.load(pointers, exists, 0.0)
    return x * sigmoid(x)


@triton.jit
def _unit_length(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 0) + 1e-6)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """Triton has no log1p. Where 1 + small would lose small's digits, two terms of its series are enough."""
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(small < 1e-3, small - 0.5 * small * small, tl.log(1 + small))


@triton.jit
def _delta_net(
    convolved: tl.tensor, x: tl.tensor, rates: tl.tensor, step_bias: tl.tensor,
    rows: tl.tensor, tables: tl.tensor, links: tl.tensor, states: tl.tensor, logs: tl.tensor, out: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, IS_TILED: tl.constexpr,
    PAGE_SIZE: tl.constexpr, PADDED_KEYS: tl.constexpr, TILE_VALUES: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Every row of every pass goes through this one compiled loop, so its plain sums always have one order."""
    follow(CHAINED)
    channels: tl.constexpr = 2 * KEY_HEADS * KEYS + HEADS * VALUES
    entry_size: tl.constexpr = KEYS + VALUES + 1
    row, head = tl.load(links + 2 * tl.program_id(0)), tl.program_id(1)
    if row >= 0:
        keys, values = tl.arange(0, PADDED_KEYS), tl.program_id(2) * TILE_VALUES + tl.arange(0, TILE_VALUES)
        is_key, is_value = keys < KEYS, values < VALUES
        tile = (head * KEYS + keys[:, None]) * VALUES + values[None, :]
        in_tile = is_key[:, None] & is_value[None, :]
        state = states + tl.load(rows + row * FIELDS + STATE).to(tl.int64) * HEADS * KEYS * VALUES
        verified = tl.load(state + tile, in_tile, 0.0)
        key_head = head % KEY_HEADS if IS_TILED else head // (HEADS // KEY_HEADS)
        while row >= 0:
            own, source = rows + row * FIELDS, convolved + row * channels
            position, settled, save = tl.load(own + POSITION), tl.load(own + SETTLED), tl.load(own + SAVE)
            query = _unit_length(_silu_of(source + key_head * KEYS + keys, is_key)) * KEYS**-0.5
            key = _unit_length(_silu_of(source + (KEY_HEADS + key_head) * KEYS + keys, is_key))
            value = _silu_of(source + 2 * KEY_HEADS * KEYS + head * VALUES + values, is_value)
            # A row of x ends with each head's step size, and then each head's time.
            row_end = x + (row + 1) * (channels + HEADS * VALUES + 2 * HEADS)
            size = sigmoid(tl.load(row_end - 2 * HEADS + head))
            time = _softplus(tl.load(row_end - HEADS + head) + tl.load(step_bias + head))
            decay = tl.exp(tl.load(rates + head) * time)

            verified = tl.where(position == 0, 0.0, verified)
            matrix = verified
            for ancestor in range(settled, position):
                logged = logs + (_slot_at(own, tables, ancestor, PAGE_SIZE) * HEADS + head) * entry_size
                matrix = _stepped(matrix, logged, keys, values, KEYS, VALUES)
            correction = size * (value - decay * tl.sum(key[:, None] * matrix, 0))
            matrix = matrix * decay + key[:, None] * correction[None, :]
            tl.store(out + (row * HEADS + head) * VALUES + values, tl.sum(query[:, None] * matrix, 0), is_value)

            if position < settled:
                verified = matrix
            else:
                # Every tile writes the same key and decay, so that none has to wait for another.
                entry = logs + (tl.load(own + SLOT).to(tl.int64) * HEADS + head) * entry_size
                tl.store(entry + keys, key, is_key)
                tl.store(entry + KEYS + values, correction, is_value)
                tl.store(entry + KEYS + VALUES, decay)
                tl.debug_barrier()
            if save >= 0:
                tl.store(states + save.to(tl.int64) * HEADS * KEYS * VALUES + tile, matrix, in_tile)
            row = tl.load(links + 2 * row + 1)
        tl.store(state + tile, verified, in_tile)


def delta_net(
    launcher: Launcher, x: Tensor, inputs: Inputs, links: Tensor, memory: Memory, rule: DeltaRule
) -> tuple[Tensor, Tensor]:
    """Each head's output before its norm, and the output gates."""
    _, heads, key_dim, value_dim = memory.matrices.shape
    convolved = convolve(launcher, x, inputs, links, memory, rule.taps, None)
    out = x.new_zeros(len(x), heads * value_dim)
    launcher.run(
        _delta_net,
        (len(x), heads, triton.cdiv(value_dim, _VALUES)),
        *(convolved, x, rule.rates, rule.step_bias),
        *(inputs.rows, inputs.tables, links, memory.matrices, memory.logged_steps, out),
        *(heads, rule.key_heads, key_dim, value_dim, rule.is_tiled),
        *(inputs.page_size, triton.next_power_of_2(key_dim), _VALUES),
    )
    return out, x[:, convolved.shape[1] : -2 * heads]


@triton.jit(do_not_specialize=["count"])
def _fold(
    state: tl.tensor, logs: tl.tensor, slots: tl.tensor, count: int,
    HEADS: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
    PADDED_KEYS: tl.constexpr, TILE_VALUES: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    follow(CHAINED)
    head = tl.program_id(0)
    keys, values = tl.arange(0, PADDED_KEYS), tl.program_id(1) * TILE_VALUES + tl.arange(0, TILE_VALUES)
    tile = state + (head * KEYS + keys[:, None]) * VALUES + values[None, :]
    in_tile = (keys < KEYS)[:, None] & (values < VALUES)[None, :]
    matrix = tl.load(tile, in_tile, 0.0)
    for index in range(count):
        entry = logs + (tl.load(slots + index) * HEADS + head) * (KEYS + VALUES + 1)
        matrix = _stepped(matrix, entry, keys, values, KEYS, VALUES)
    tl.store(tile, matrix, in_tile)


def fold(launcher: Launcher, memories: Sequence[Memory], state: int, position: int, slots: Sequence[int]) -> None:
    path = upload(np.array([slots, range(position, position + len(slots))], np.int64), memories[0].inputs.device)
    for memory in memories:
        tap_count = memory.inputs.shape[1]
        last_slots, last_positions = path[:, -tap_count:]
        memory.inputs[state].index_copy_(0, last_positions % tap_count, memory.logged_inputs[last_slots])
        _, heads, key_dim, value_dim = memory.matrices.shape
        launcher.run(
            _fold,
            (heads, triton.cdiv(value_dim, _VALUES)),
            *(memory.matrices[state], memory.logged_steps, path, len(slots)),
            *(heads, key_dim, value_dim, triton.next_power_of_2(key_dim), _VALUES),
        )
