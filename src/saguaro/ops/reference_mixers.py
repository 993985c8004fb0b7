"""In plain torch, the ops in which a row sees earlier positions: attention, the convolution and the delta net."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from saguaro.kv.batch import PAGES_AT, POSITION, SAVE, SETTLED, SLOT, STATE, Batch
from saguaro.ops.rules import CAUSAL, Attending, DeltaRule, StateShape


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    if weight is None:
        return x
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


class Int8Cache(NamedTuple):
    """Keys and values as whole numbers, with a scale for each head."""

    codes: Tensor  # [keys or values, slot, kv head, dimension]
    scales: Tensor  # the same, with one for all dimensions


# Otherwise a cache is one tensor in the shape of those codes.
KvCache = Tensor | Int8Cache


def kv_tensors(cache: KvCache) -> tuple[Tensor, ...]:
    return cache if isinstance(cache, Int8Cache) else (cache,)


def attention(batch: Batch, qkv: Tensor, cos_sin: Tensor, cache: KvCache, rule: Attending) -> Tensor:
    """Rotates, writes the new keys and values, and attends to what the cache then holds."""
    stored, *scales = kv_tensors(cache)
    rows = torch.from_numpy(batch.rows).to(qkv.device).long()
    heads = qkv.unflatten(-1, (-1, stored.shape[3]))
    queries = _rotate(rms_norm(heads[:, : rule.heads], rule.query_norm, rule.eps), cos_sin)
    growth = 1 + rule.growth * torch.log1p(rows[:, POSITION] // rule.growth_period)
    queries = queries * rule.scale * growth[:, None, None]
    if rule.stores:
        store(batch, heads[:, rule.heads :].flatten(1), cos_sin, cache, rule)

    mixed = torch.empty_like(queries)
    tables = batch.rows[:, PAGES_AT]
    for table in np.unique(tables):
        own = np.flatnonzero(tables == table).tolist()
        seen = [_seen_slots(batch, row, rule) for row in own]
        slots = np.unique(np.concatenate(seen))
        is_visible = torch.from_numpy(np.stack([np.isin(slots, one) for one in seen])).to(qkv.device)
        keys, values = stored[:, slots].float() * (scales[0][:, slots] if scales else 1)
        mixed[own] = _attend(queries[own], keys, values, is_visible, rule.sinks)
    return mixed.flatten(1)


def store(batch: Batch, keys_values: Tensor, cos_sin: Tensor, cache: KvCache, rule: Attending) -> None:
    stored = kv_tensors(cache)[0]
    slots = torch.from_numpy(batch.rows[:, SLOT]).to(stored.device).long()
    k, v = keys_values.unflatten(-1, (-1, stored.shape[3])).chunk(2, 1)
    both = torch.stack([_rotate(rms_norm(k, rule.key_norm, rule.eps), cos_sin), rms_norm(v, rule.value_norm, rule.eps)])
    if isinstance(cache, Int8Cache):
        scales = both.abs().amax(-1, keepdim=True) / 127
        cache.scales[:, slots] = scales
        both = (both / scales).nan_to_num().round()
    else:
        limit = torch.finfo(stored.dtype).max
        both = both.clamp(-limit, limit)
    stored[:, slots] = both.to(stored.dtype)


def _seen_slots(batch: Batch, row: int, rule: Attending) -> NDArray[np.int32]:
    position, settled = batch.rows[row, [POSITION, SETTLED]].tolist()
    horizon = position + 1 if rule.block == CAUSAL else settled + rule.block
    first = max(0, position + 1 - rule.window) if rule.window else 0
    return batch.visible_slots(row, horizon)[first:]


def convolve_block(offsets: Tensor, x: Tensor, changes: Tensor, taps: Tensor) -> Tensor:
    """`offsets` has each row's offset in its block."""
    by_tap = taps.view(-1, x.shape[1])
    total = torch.zeros_like(x, dtype=torch.float32)
    for back, (tap, change) in enumerate(zip(by_tap, changes.chunk(len(by_tap), 1), strict=True)):
        weights = tap + change.repeat_interleave(x.shape[1] // change.shape[1], 1)
        total += weights * x.roll(back, 0).masked_fill((offsets < back)[:, None], 0)
    return total


def _attend(queries: Tensor, keys: Tensor, values: Tensor, is_visible: Tensor, sinks: Tensor | None) -> Tensor:
    grouped = queries.unflatten(1, (keys.shape[1], -1))  # [row, kv head, group, dim]
    scores = torch.einsum("rhgd,shd->rhgs", grouped, keys).masked_fill(~is_visible[:, None, None], -math.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = torch.logaddexp(total, sinks.view(keys.shape[1], -1, 1))
    return torch.einsum("rhgs,shd->rhgd", (scores - total).exp(), values).flatten(1, 2)


def _rotate(x: Tensor, cos_sin: Tensor) -> Tensor:
    cos, sin = cos_sin[:, None].chunk(2, -1)
    pairs = cos.shape[-1]
    a = x[..., :pairs]
    b = x[..., pairs : 2 * pairs]
    still = x[..., 2 * pairs :]
    return torch.cat([a * cos - b * sin, b * cos + a * sin, still], -1)


class Memory(NamedTuple):
    """A recurrent layer's states, which hold verified positions, and its log of the rows that are not yet verified."""

    inputs: Tensor  # [state, position % taps, channel]
    matrices: Tensor  # [state, head, key, value]
    logged_inputs: Tensor  # [slot, channel]
    logged_steps: Tensor  # [slot, head, a key and a correction and a decay]

    @staticmethod
    def blank(shape: StateShape, states: int, slots: int, device: torch.device) -> "Memory":
        sizes = (
            (states, shape.taps, shape.channels),
            (states, shape.heads, shape.key_dim, shape.value_dim),
            (slots, shape.channels),
            (slots, shape.heads, shape.key_dim + shape.value_dim + 1),
        )
        if device.type == "cpu":  # numpy's zeros, unlike torch's, take no memory until they are written
            return Memory(*(torch.from_numpy(np.zeros(size, np.float32)) for size in sizes))
        return Memory(*(torch.zeros(size, device=device) for size in sizes))

    def fold(self, state: int, position: int, slots: Sequence[int]) -> None:
        for own, slot in enumerate(slots, position):
            self.inputs[state, own % self.inputs.shape[1]] = self.logged_inputs[slot]
            self.matrices[state] = _stepped(self.matrices[state], self.logged_steps[slot])


def _stepped(matrix: Tensor, step: Tensor) -> Tensor:
    key, correction, decay = torch.split(step, [*matrix.shape[1:], 1], -1)
    return matrix * decay[:, None] + key[:, :, None] * correction[:, None]


def convolve(batch: Batch, x: Tensor, memory: Memory, taps: Tensor) -> Tensor:
    taps = taps.view(-1, x.shape[1])
    out = torch.zeros_like(x)
    columns = batch.rows[:, [POSITION, SLOT, STATE, SETTLED, SAVE]].tolist()
    for row, (position, slot, state, settled, save) in enumerate(columns):
        if position < settled:
            memory.inputs[state, position % len(taps)] = x[row]
        else:
            memory.logged_inputs[slot] = x[row]
        slots = batch.visible_slots(row)
        for earlier, tap in zip(range(position, -1, -1), taps.flip(0), strict=False):
            in_state = memory.inputs[state, earlier % len(taps)]
            out[row] += tap * (in_state if earlier < settled else memory.logged_inputs[slots[earlier]])
        if save >= 0:
            memory.inputs[save] = memory.inputs[state]
    return out


def delta_net(batch: Batch, x: Tensor, memory: Memory, rule: DeltaRule) -> Tensor:
    _, heads, key_dim, value_dim = memory.matrices.shape
    qkv, gates, sizes, times = x.split([memory.inputs.shape[2], heads * value_dim, heads, heads], 1)
    convolved = functional.silu(convolve(batch, qkv, memory, rule.taps))
    queries, keys, values = convolved.split([rule.key_heads * key_dim] * 2 + [heads * value_dim], 1)
    index = torch.arange(heads)
    key_heads = index % rule.key_heads if rule.is_tiled else index // (heads // rule.key_heads)
    queries, keys = (_unit_length(one.unflatten(1, (-1, key_dim)))[:, key_heads] for one in (queries, keys))
    values = values.unflatten(1, (heads, value_dim))
    decays = (rule.rates * functional.softplus(times + rule.step_bias)).exp()[..., None]

    mixed = torch.empty_like(values)
    columns = batch.rows[:, [POSITION, SLOT, STATE, SETTLED, SAVE]].tolist()
    for row, (position, slot, state, settled, save) in enumerate(columns):
        if position == 0:
            memory.matrices[state] = 0
        matrix = memory.matrices[state]
        for ancestor in batch.visible_slots(row)[settled:position]:
            matrix = _stepped(matrix, memory.logged_steps[ancestor])
        recalled = decays[row] * torch.einsum("hk,hkv->hv", keys[row], matrix)
        correction = sizes[row, :, None].sigmoid() * (values[row] - recalled)
        step = torch.cat([keys[row], correction, decays[row]], 1)
        matrix = _stepped(matrix, step)
        mixed[row] = torch.einsum("hk,hkv->hv", queries[row] / math.sqrt(key_dim), matrix)
        if position < settled:
            memory.matrices[state] = matrix
        else:
            memory.logged_steps[slot] = step
        if save >= 0:
            memory.matrices[save] = matrix
    return rms_norm(mixed, rule.norm, rule.eps).flatten(1) * functional.silu(gates)


def _unit_length(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)
