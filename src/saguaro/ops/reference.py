"""The plain torch back end, on any device: the definition of every op, and the oracle of the fast back ends."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.nn import functional

from saguaro.arrays import Bytes, Flags, Ints
from saguaro.kv.batch import POSITION, SETTLED, TOKEN, Batch, OwnArray
from saguaro.kv.pages import PAGE_SIZE
from saguaro.ops import reference_experts, reference_mixers
from saguaro.ops.backend import Biases, Draws, Filter, Floors, Forward, HostStage, Outputs, Penalties, Ranking, Reduce
from saguaro.ops.blocks import QuantizedBlocks
from saguaro.ops.kinds import TORCH
from saguaro.ops.reference_mixers import Int8Cache, KvCache, Memory, kv_tensors
from saguaro.ops.reference_noise import gumbel
from saguaro.ops.rules import Activation, Attending, DeltaRule, Expert, KvShape, Matrix, Routing, StateShape
from saguaro.ops.state_arrays import HostStateArrays, StateArrays
from saguaro.ops.transfers import on_device


@dataclass(frozen=True)
class PlainMatrix:
    weight: Tensor
    bias: Tensor | None


class TorchOps:
    """Activations are float32. Off the CPU, a product runs in its weight's type."""

    def __init__(self, batch: Batch, device: torch.device) -> None:
        self._batch = batch
        self._device = device
        self._rows = torch.from_numpy(batch.rows).to(device).long()
        self.emitted: list[Tensor] = []

    def embed(self, table: PlainMatrix, first: int = 0) -> Tensor:
        return embedded(table.weight.__getitem__, len(table.weight), self._rows[:, TOKEN] - first)

    def states(self) -> Tensor:
        return torch.tensor(self._batch.states, device=self._device)

    def emit(self, x: Tensor) -> None:
        self.emitted.append(x)

    def rotary(self, frequencies: Tensor, scale: float) -> Tensor:
        return rotary(self._rows[:, POSITION], frequencies, scale)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b

    def multiply(self, a: Tensor, b: Tensor) -> Tensor:
        return a * b

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def columns(self, x: Tensor, start: int, stop: int) -> Tensor:
        return x[:, start:stop]

    def join(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.cat([a, b], 1)

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return reference_mixers.rms_norm(x.unflatten(1, (-1, len(weight))), weight, eps).flatten(1)

    def linear(self, x: Tensor, matrix: PlainMatrix) -> Tensor:
        weight = matrix.weight.float() if x.is_cpu else matrix.weight
        product = functional.linear(x.to(weight.dtype), weight).float()
        return product if matrix.bias is None else product + matrix.bias

    def activate(self, x: Tensor, rule: Activation) -> Tensor:
        return reference_experts.activate(x, rule)

    def gate(self, gate_up: Tensor, rule: Activation) -> Tensor:
        return reference_experts.gate(gate_up, rule)

    def experts(
        self, x: Tensor, logits: Tensor, experts: Sequence[Expert], routing: Routing, activation: Activation
    ) -> Tensor:
        return reference_experts.mix(self.linear, x, logits, experts, routing, activation)

    def attention(self, qkv: Tensor, cos_sin: Tensor, cache: KvCache, rule: Attending) -> Tensor:
        batch = self._batch.for_recent() if rule.window else self._batch
        if len(qkv) < len(batch.rows):  # only the rows that want logits have come this far
            batch = batch._replace(rows=batch.rows[batch.outputs])
        return reference_mixers.attention(batch, qkv, cos_sin, cache, rule)

    def store(self, keys_values: Tensor, cos_sin: Tensor, cache: KvCache, rule: Attending) -> None:
        batch = self._batch.for_recent() if rule.window else self._batch
        reference_mixers.store(batch, keys_values, cos_sin, cache, rule)

    def convolve_block(self, x: Tensor, changes: Tensor, taps: Tensor) -> Tensor:
        return reference_mixers.convolve_block(self._rows[:, POSITION] - self._rows[:, SETTLED], x, changes, taps)

    def convolve(self, x: Tensor, cache: Memory, taps: Tensor, bias: Tensor | None) -> Tensor:
        convolved = reference_mixers.convolve(self._batch.for_recent(), x, cache, taps)
        return convolved if bias is None else convolved + bias

    def delta_net(self, x: Tensor, cache: Memory, rule: DeltaRule) -> Tensor:
        return reference_mixers.delta_net(self._batch.for_recent(), x, cache, rule)

    def outputs(self, x: Tensor) -> Tensor:
        return x[torch.from_numpy(self._batch.outputs).to(self._device)]

    def all_reduce(self, x: Tensor, reduce: Reduce) -> Tensor:
        reduce(x)
        return x

    def on_host(self, stage: HostStage, inputs: Sequence[Tensor]) -> list[Tensor]:
        counts = (len(self._batch.rows), len(self._batch.outputs))
        return stage.run(inputs, *counts, self._device, lambda work: work())


def embedded(look_up: Callable[[Tensor], Tensor], count: int, index: Tensor) -> Tensor:
    """Looks up rows of a table that has `count`. An index outside it gives zeros, since another rank has that token."""
    inside = index.clamp(0, count - 1)
    return look_up(inside).float().masked_fill((inside != index)[:, None], 0)


def rotary(positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
    angles = positions[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], -1) * scale


class TorchBackend:
    kind = TORCH
    state_arrays: StateArrays = HostStateArrays()

    def __init__(self, device: str = "cpu") -> None:
        self.device = torch.device(device)

    def matrix(self, weight: Tensor | QuantizedBlocks, bias: Tensor | None = None) -> Matrix:
        dense = torch.from_numpy(weight.dequantize()) if isinstance(weight, QuantizedBlocks) else weight
        return PlainMatrix(dense.to(self.device, copy=True), None if bias is None else self.vector(bias))

    def vector(self, values: ArrayLike) -> Tensor:
        own = values if isinstance(values, Tensor) else torch.tensor(values)
        return own.to(self.device, torch.float32, copy=True)

    def kv_cache(self, shape: KvShape, slots: int, dtype: str) -> KvCache:
        heads = (2, slots, shape.kv_heads)
        stored = torch.empty(*heads, shape.head_dim, dtype=getattr(torch, dtype), device=self.device)
        return Int8Cache(stored, torch.empty(*heads, 1, device=self.device)) if dtype == "int8" else stored

    def state_cache(self, shape: StateShape, states: int, slots: int) -> Memory:
        return Memory.blank(shape, states, slots, self.device)

    def copy_slots(self, caches: Sequence[KvCache], sources: Sequence[int], destinations: Sequence[int]) -> None:
        origin, end = self._on_device(np.array(sources), np.array(destinations))
        for cache in caches:
            for tensor in kv_tensors(cache):
                tensor[:, end] = tensor[:, origin]

    def fold(self, caches: Sequence[Memory], state: int, position: int, slots: Sequence[int]) -> None:
        for cache in caches:
            cache.fold(state, position, slots)

    def copy_states(self, caches: Sequence[Memory], sources: Sequence[int], destinations: Sequence[int]) -> None:
        origin, end = self._on_device(np.array(sources), np.array(destinations))
        for cache in caches:
            cache.inputs[end] = cache.inputs[origin]
            cache.matrices[end] = cache.matrices[origin]

    def read_units(self, cache: KvCache | Memory, units: Sequence[int]) -> Bytes:
        parts = [tensor[list(units)].contiguous().flatten(1).view(torch.uint8) for tensor in _by_unit(cache)]
        return torch.cat(parts, 1).cpu().numpy()

    def write_units(self, cache: KvCache | Memory, units: Sequence[int], data: Bytes) -> None:
        tensors = _by_unit(cache)
        parts = torch.tensor(data, device=self.device).split([tensor[0].nbytes for tensor in tensors], 1)
        for tensor, part in zip(tensors, parts, strict=True):
            tensor[list(units)] = part.clone().view(tensor.dtype).view(len(units), *tensor.shape[1:])

    def compile(self, forward: Forward, state_width: int = 0) -> Callable[[Batch], Outputs]:
        def run(batch: Batch) -> Outputs:
            ops = TorchOps(batch, self.device)
            logits = forward(ops)
            return Outputs(logits, torch.cat(ops.emitted, 1).cpu().numpy() if ops.emitted else None)

        return run

    def own_stream(self) -> AbstractContextManager[object]:
        if self.device.type != "cuda":
            return nullcontext()
        torch.cuda.current_stream(self.device).synchronize()  # loading may still be under way there
        return torch.cuda.stream(torch.cuda.Stream(self.device))

    def spare_cores(self) -> AbstractContextManager[bool]:
        return nullcontext(False)

    def spread(self, logits: Tensor, tokens: OwnArray, vocab: int) -> Tensor:
        logits, columns = self._on_device(logits, tokens)
        # Ids outside the vocabulary go to one more column, which is then dropped.
        columns = columns.masked_fill((columns < 0) | (columns >= vocab), vocab).expand_as(logits)
        blank = logits.new_full((len(logits), vocab + 1), -math.inf)
        return blank.scatter_reduce_(1, columns, logits, "amax")[:, :vocab]

    def bias(self, logits: Tensor, biases: Biases) -> None:
        seq_indices, tokens, amounts = self._on_device(*biases)
        # Padding, and the rows that have no list, add zero to token 0.
        is_entry = (tokens[seq_indices] >= 0) & (seq_indices >= 0)[:, None]
        logits.scatter_add_(
            1, tokens[seq_indices].masked_fill(~is_entry, 0), amounts[seq_indices].masked_fill(~is_entry, 0)
        )

    def penalize(self, logits: Tensor, penalties: Penalties) -> None:
        logits.copy_(_penalized(logits, *self._on_device(*penalties)))

    def _on_device(self, *arrays: NDArray[np.generic] | Tensor) -> list[Tensor]:
        return [on_device(array, self.device) for array in arrays]

    def keep(self, logits: Tensor, rows: Ints, allowed: Flags) -> None:
        # The flags travel to the device eight to a byte.
        which, packed, masks = self._on_device(rows, np.packbits(allowed, 1), 128 >> np.arange(8, dtype=np.uint8))
        is_banned = ((packed[..., None] & masks) == 0).flatten(1)[:, : logits.shape[1]]
        logits[which] = logits[which].masked_fill(is_banned, -math.inf)

    def cutoffs(self, logits: Tensor, filters: Sequence[Filter]) -> Floors:
        return np.array([_cutoff(row, rule) for row, rule in zip(_exact(logits), filters, strict=True)])

    def normalizers(self, logits: Tensor, rules: Sequence[tuple[float, float]]) -> list[float]:
        return [
            temperature * float(torch.logsumexp(row[row >= floor] / temperature, 0))
            for row, (temperature, floor) in zip(_exact(logits), rules, strict=True)
        ]

    def draw(self, logits: Tensor, draws: Draws, count: int) -> Ranking:
        scores = _exact(logits)
        for row, temperature, floor, key in zip(scores, *(column.tolist() for column in draws), strict=True):
            row[row < floor] = -math.inf
            if temperature > 0:
                row += temperature * gumbel(key, len(row))
        scores = functional.pad(scores, (0, max(0, count - scores.shape[1])), value=-math.inf)
        best, tokens = (x[:, :count] for x in scores.sort(descending=True, stable=True))
        return Ranking(tokens.masked_fill(best == -math.inf, -1).numpy(), best.float().numpy())

    def top_k(self, logits: Tensor, count: int) -> tuple[OwnArray, OwnArray]:
        return self.draw(logits, Draws.greedy(len(logits)), count)

    def draw_and_rank(self, logits: Tensor, draws: Draws, count: int) -> tuple[Ints, Ranking]:
        return self.draw(logits, draws, 1).tokens[:, 0], self.draw(logits, draws.without_floors(), count)


def _by_unit(cache: KvCache | Memory) -> list[Tensor]:
    """Views of a cache's tensors, with the page or the state first."""
    if isinstance(cache, Memory):
        return [tensor for tensor in (cache.inputs, cache.matrices) if tensor.numel()]
    return [tensor.unflatten(1, (-1, PAGE_SIZE)).transpose(0, 1) for tensor in kv_tensors(cache)]


def _penalized(
    logits: Tensor, seq_indices: Tensor, paths: Tensor, tokens: Tensor, counts: Tensor, amounts: Tensor
) -> Tensor:
    vocab = logits.shape[1]
    listed = torch.cat([tokens[seq_indices], paths], 1)
    times = torch.cat([counts[seq_indices], torch.ones_like(paths)], 1)
    # Padding goes to one more column, which is then dropped.
    listed = listed.masked_fill((listed < 0) | (listed >= vocab), vocab)
    blank = logits.new_zeros(len(logits), vocab + 1)
    generated = blank.scatter_add(1, listed, times)[:, :vocab]
    is_seen = blank.bool().scatter(1, listed, True)[:, :vocab]
    repetition, frequency, presence = amounts[seq_indices].split(1, 1)
    scaled = torch.where(logits > 0, logits / repetition, logits * repetition)
    return torch.where(is_seen, scaled - frequency * generated - presence * generated.sign(), logits)


def _exact(logits: Tensor) -> Tensor:
    """A float64 copy on the host, in which NaN is a token that cannot be drawn."""
    return logits.cpu().double().nan_to_num(-math.inf, math.inf, -math.inf)


def _cutoff(logits: Tensor, rule: Filter) -> float:
    kept = logits.sort(descending=True).values
    if rule.min_p > 0:
        kept = kept[kept >= (kept[0] + rule.temperature * math.log(rule.min_p)).float()]
    if 0 < rule.top_k < len(kept):
        kept = kept[kept >= kept[rule.top_k - 1]]
    if rule.top_p < 1:
        short = int((torch.softmax(kept / rule.temperature, 0).cumsum(0) < rule.top_p).sum())
        kept = kept[: short + 1]
    return float(kept[-1])
