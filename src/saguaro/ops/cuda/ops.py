"""The ops of a pass on a GPU. Only a split model needs the host in mid-pass, so any other pass is one CUDA graph.

Plain torch only copies, adds and multiplies single numbers here, which gives the same bits however it goes about it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from saguaro.kv.batch import POSITION, SETTLED
from saguaro.ops import reference_mixers
from saguaro.ops.backend import Forward, HostStage, Reduce
from saguaro.ops.cuda import attention, elementwise, recurrence, rope
from saguaro.ops.cuda.arithmetic import Curve
from saguaro.ops.cuda.capture import OutsideGraph, at_once
from saguaro.ops.cuda.experts import Banks, mix
from saguaro.ops.cuda.inputs import Inputs
from saguaro.ops.cuda.launcher import Features, Launcher
from saguaro.ops.cuda.matrices import CudaMatrix
from saguaro.ops.cuda.norm import Norm
from saguaro.ops.cuda.tiles import Tiling
from saguaro.ops.cuda.values import Evaluator, Normed, Product, Scaled, Sum, Value
from saguaro.ops.reference_mixers import KvCache, Memory
from saguaro.ops.rules import SILU, Activation, Attending, DeltaRule, Expert, Routing


class Results(NamedTuple):
    logits: Tensor
    states: Tensor | None  # that the pass emitted
    reads_recent: bool  # whether it looked at `Inputs.recent`


@dataclass(frozen=True)
class Model:
    """A model's pass, and what is kept between its runs."""

    forward: Forward
    device: torch.device
    state_width: int = 0
    tiling: Tiling = field(default_factory=Tiling)
    banks: dict[int, Banks] = field(default_factory=dict)  # by the identity of a layer's list of experts

    def run(self, features: Features, inputs: Inputs, outside_graph: OutsideGraph = at_once) -> Results:
        ops = CudaOps(self, Launcher(features), inputs, outside_graph)
        logits = ops.tensor(self.forward(ops))
        return Results(logits, torch.cat(ops.emitted, 1) if ops.emitted else None, ops.reads_recent)


class CudaOps:
    def __init__(self, model: Model, launcher: Launcher, inputs: Inputs, outside_graph: OutsideGraph) -> None:
        self._outside_graph = outside_graph
        self._banks = model.banks
        self._launcher = launcher
        self._inputs = inputs
        # Until an embedding shows the model's type. Some models overflow float16, but the interpreter has no bfloat16.
        dtype = torch.bfloat16 if model.device.type == "cuda" else torch.float16
        self._evaluator = Evaluator(launcher, model.tiling, dtype)
        self.tensor = self._evaluator.tensor
        self.emitted: list[Tensor] = []
        self.reads_recent = False
        self._has_embedded = False

    def embed(self, table: CudaMatrix, first: int = 0) -> Value:
        if not self._has_embedded:  # a later table may be an adapter's, of another type
            self._evaluator.dtype = table.input_dtype(self._evaluator.dtype)
        self._has_embedded = True
        return Value(elementwise.embed(self._launcher, self._inputs.rows, table, first))

    def states(self) -> Value:
        assert self._inputs.states is not None
        return Value(self._inputs.states)

    def emit(self, x: Value) -> None:
        self.emitted.append(self.tensor(x))

    def rotary(self, frequencies: Tensor, scale: float) -> Value:
        return Value(elementwise.rotary(self._launcher, self._inputs.rows, frequencies, scale))

    def add(self, a: Value, b: Value) -> Value:
        return Value(Sum(a, b))

    def multiply(self, a: Value, b: Value) -> Value:
        return Value(self.tensor(a) * self.tensor(b))

    def scale(self, x: Value, factor: float) -> Value:
        return Value(Scaled(x, factor))

    def join(self, a: Value, b: Value) -> Value:
        return Value(torch.cat([self.tensor(a), self.tensor(b)], 1))

    def columns(self, x: Value, start: int, stop: int) -> Value:
        return Value(self.tensor(x)[:, start:stop].clone(memory_format=torch.contiguous_format))

    def norm(self, x: Value, weight: Tensor, eps: float) -> Value:
        return Value(Normed(x, Norm(weight, eps)))

    def linear(self, x: Value, matrix: CudaMatrix) -> Value:
        return Value(Product(x, matrix))

    def activate(self, x: Value, rule: Activation) -> Value:
        return Value(elementwise.activate(self._launcher, self.tensor(x), Curve.of(rule)))

    def gate(self, gate_up: Value, rule: Activation) -> Value:
        return Value(self._evaluator.gate(gate_up, Curve.of(rule)))

    def experts(
        self, x: Value, logits: Value, experts: Sequence[Expert], routing: Routing, activation: Activation
    ) -> Value:
        if id(experts) not in self._banks:
            self._banks[id(experts)] = Banks.of(experts)
        banks = self._banks[id(experts)]
        router_logits = self.tensor(logits)
        if not len(router_logits):
            return x
        rows = self.tensor(x, banks.gate_up[0].first.input_dtype(self._evaluator.dtype))
        return Value(mix(self._launcher, rows, router_logits, banks, routing, Curve.of(activation)))

    def attention(self, qkv: Value, cos_sin: Value, cache: KvCache, rule: Attending) -> Value:
        inputs = self._attention_inputs(cos_sin, rule)
        queries = rope.rotate_and_store(
            self._launcher, self.tensor(qkv), self.tensor(cos_sin), inputs.rows, cache, rule
        )
        return Value(attention.attend(self._launcher, queries, cache, inputs, rule, self._evaluator.dtype))

    def store(self, keys_values: Value, cos_sin: Value, cache: KvCache, rule: Attending) -> None:
        rows = self._attention_inputs(cos_sin, rule).rows
        rope.rotate_and_store(self._launcher, self.tensor(keys_values), self.tensor(cos_sin), rows, cache, rule)

    def convolve_block(self, x: Value, changes: Value, taps: Tensor) -> Value:
        places = self._inputs.rows[:, POSITION] - self._inputs.rows[:, SETTLED]
        return Value(reference_mixers.convolve_block(places, self.tensor(x), self.tensor(changes), taps))

    def convolve(self, x: Value, cache: Memory, taps: Tensor, bias: Tensor | None) -> Value:
        return Value(recurrence.convolve(self._launcher, self.tensor(x), self._recent, self._links, cache, taps, bias))

    def delta_net(self, x: Value, cache: Memory, rule: DeltaRule) -> Value:
        mixed, gates = recurrence.delta_net(self._launcher, self.tensor(x), self._recent, self._links, cache, rule)
        activated = elementwise.activate(self._launcher, gates, Curve.of(SILU))
        return self.multiply(self.norm(Value(mixed), rule.norm, rule.eps), Value(activated))

    def outputs(self, x: Value) -> Value:
        whole = x.source if isinstance(x.source, Tensor) else self.tensor(x)
        return Value(whole[self._inputs.outputs], has_only_output_rows=True)

    def all_reduce(self, x: Value, reduce: Reduce) -> Value:
        total = self.tensor(x)
        reduce(total)
        return Value(total)

    def on_host(self, stage: HostStage, inputs: Sequence[Value]) -> list[Value]:
        rows, outputs = self._inputs.rows, self._inputs.outputs
        results = stage.run(list(map(self.tensor, inputs)), len(rows), len(outputs), rows.device, self._outside_graph)
        return list(map(Value, results, stage.has_only_output_rows))

    def _attention_inputs(self, cos_sin: Value, rule: Attending) -> Inputs:
        if cos_sin.has_only_output_rows:
            return self._recent_output_rows if rule.window else self._output_rows
        return self._recent if rule.window else self._inputs

    @property
    def _recent(self) -> Inputs:
        assert self._inputs.recent is not None
        self.reads_recent = True
        return self._inputs.recent

    @cached_property
    def _output_rows(self) -> Inputs:
        return self._inputs.of_output_rows()

    @cached_property
    def _recent_output_rows(self) -> Inputs:
        return self._recent.of_output_rows()

    @cached_property
    def _links(self) -> Tensor:
        return recurrence.links_of(self._recent)
