"""The ops of a pass on a GPU. Where there is no Triton kernel yet, the reference op stands in."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from saguaro.kv.batch import POSITION, SETTLED, TOKEN
from saguaro.ops import reference_experts, reference_mixers
from saguaro.ops.backend import Reduce
from saguaro.ops.cuda import attention, product, recurrence, rows
from saguaro.ops.cuda import experts as mixture
from saguaro.ops.cuda.inputs import Inputs, NeedsHost
from saguaro.ops.cuda.product import QuantizedMatrix
from saguaro.ops.reference import PlainMatrix, TorchOps, embedded, rotary
from saguaro.ops.reference_mixers import Memory
from saguaro.ops.rules import CAUSAL, SILU, Activation, Attending, DeltaRule, Expert, Routing


@dataclass
class Value:
    """A sum is left for the norm that follows to work out, which saves a kernel."""

    base: Tensor
    addend: Tensor | None = None

    @property
    def tensor(self) -> Tensor:
        return self.base if self.addend is None else self.base + self.addend


class CudaOps:
    """The residual stream is float32. Other activations have the embedding's type, as cuBLAS wants them."""

    def __init__(self, inputs: Inputs, dtype: torch.dtype, banks: dict[int, mixture.Banks]) -> None:
        """`banks` outlives the pass. It has each layer's table of experts, by the identity of their list."""
        self._inputs = inputs
        self._banks = banks
        self._dtype = dtype
        self.emitted: list[Tensor] = []

    @cached_property
    def _reference(self) -> TorchOps:
        if self._inputs.batch is None:
            raise NeedsHost
        return TorchOps(self._inputs.batch, self._inputs.rows.device)

    @cached_property
    def _recent(self) -> tuple[Inputs, Tensor]:
        assert self._inputs.recent is not None
        return self._inputs.recent, recurrence.links_of(self._inputs.recent)

    def embed(self, table: PlainMatrix | QuantizedMatrix, first: int = 0) -> Value:
        tokens = self._inputs.rows[:, TOKEN] - first
        if isinstance(table, QuantizedMatrix):
            return Value(embedded(table.channels, len(table.codes), tokens))
        self._dtype = table.weight.dtype
        return Value(embedded(table.weight.__getitem__, len(table.weight), tokens))

    def states(self) -> Value:
        assert self._inputs.states is not None
        return Value(self._inputs.states)

    def emit(self, x: Value) -> None:
        self.emitted.append(x.tensor.float())

    def rotary(self, frequencies: Tensor, scale: float) -> Value:
        return Value(rotary(self._inputs.rows[:, POSITION], frequencies, scale))

    def add(self, a: Value, b: Value) -> Value:
        return Value(a.tensor, b.tensor)

    def multiply(self, a: Value, b: Value) -> Value:
        return Value(a.tensor * b.tensor)

    def scale(self, x: Value, factor: float) -> Value:
        return Value(x.tensor.float() * factor)

    def join(self, a: Value, b: Value) -> Value:
        return Value(torch.cat([a.tensor, b.tensor], 1))

    def columns(self, x: Value, start: int, stop: int) -> Value:
        return Value(x.tensor[:, start:stop].contiguous())

    def norm(self, x: Value, weight: Tensor, eps: float) -> Value:
        runs = [None if part is None else part.reshape(-1, len(weight)) for part in (x.base, x.addend)]
        assert runs[0] is not None
        total, out = rows.norm(runs[0], runs[1], weight, eps, self._dtype)
        x.base, x.addend = total.view_as(x.base), None
        return Value(out.view_as(x.base))

    def linear(self, x: Value, matrix: PlainMatrix | QuantizedMatrix) -> Value:
        return Value(self._linear(x.tensor, matrix))

    def _linear(self, x: Tensor, matrix: PlainMatrix | QuantizedMatrix) -> Tensor:
        if isinstance(matrix, QuantizedMatrix):
            return product.multiply(x.to(self._dtype), matrix)
        return torch.nn.functional.linear(x.to(matrix.weight.dtype), matrix.weight, matrix.bias)

    def activate(self, x: Value, rule: Activation) -> Value:
        return Value(reference_experts.activate(x.tensor, rule))

    def gate(self, gate_up: Value, rule: Activation) -> Value:
        return Value(rows.gate(gate_up.tensor) if rule == SILU else reference_experts.gate(gate_up.tensor, rule))

    def experts(
        self, x: Value, logits: Value, experts: Sequence[Expert], routing: Routing, activation: Activation
    ) -> Value:
        if not len(x.base):
            return Value(x.base)
        if id(experts) not in self._banks:
            self._banks[id(experts)] = mixture.Banks.of(experts)
        banks = self._banks[id(experts)]
        chosen, weights = reference_experts.route(logits.tensor.float(), routing)
        tiles = mixture.tiles_of(chosen, len(experts))
        gate_up = torch.cat([mixture.multiply(x.tensor, bank, tiles, self._dtype) for bank in banks.gate_up], 1)
        down = mixture.multiply(self.gate(Value(gate_up), activation).tensor, banks.down, tiles, self._dtype)
        return Value((weights[..., None] * down.unflatten(0, chosen.shape)).sum(1))

    def attention(self, qkv: Value, cos_sin: Value, cache: Tensor, rule: Attending) -> Value:
        has_extras = rule.window or rule.growth or rule.sinks is not None or rule.value_norm is not None
        if has_extras or rule.block != CAUSAL or not rule.stores:
            return Value(self._reference.attention(qkv.tensor.float(), cos_sin.tensor, cache, rule))
        queries = rows.rotate_and_store(qkv.tensor, cos_sin.tensor, self._inputs.rows, cache, rule)
        return Value(attention.attend(queries, cache, self._inputs, rule.scale, self._dtype))

    def store(self, keys_values: Value, cos_sin: Value, cache: Tensor, rule: Attending) -> None:
        self._reference.store(keys_values.tensor.float(), cos_sin.tensor, cache, rule)

    def convolve_block(self, x: Value, changes: Value, taps: Tensor) -> Value:
        places = self._inputs.rows[:, POSITION] - self._inputs.rows[:, SETTLED]
        return Value(reference_mixers.convolve_block(places, x.tensor, changes.tensor, taps))

    def convolve(self, x: Value, cache: Memory, taps: Tensor, bias: Tensor | None) -> Value:
        convolved = recurrence.convolve(x.tensor, *self._recent, cache, taps)
        return Value(convolved if bias is None else convolved + bias)

    def delta_net(self, x: Value, cache: Memory, rule: DeltaRule) -> Value:
        mixed, gates = recurrence.delta_net(x.tensor, *self._recent, cache, rule)
        return Value(self.norm(Value(mixed), rule.norm, rule.eps).tensor * torch.nn.functional.silu(gates))

    def outputs(self, x: Value) -> Value:
        return Value(x.tensor[self._inputs.outputs])

    def all_reduce(self, x: Value, reduce: Reduce) -> Value:
        reduce(total := x.tensor)
        return Value(total)
