"""Ops that append to a native program instead of running."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from saguaro.arrays import Floats
from saguaro.ops import _native
from saguaro.ops._native import Cache, Matrix, Memory, Value
from saguaro.ops.backend import Reduce
from saguaro.ops.rules import Activation, Attending, DeltaRule, Expert, Routing


@dataclass
class Exchange:
    """The hidden states of the run in progress."""

    given: Floats | None = None
    emitted: list[Floats] = field(default_factory=list)

    def give(self, rows: Floats) -> None:
        rows[:] = self.given

    def take(self, rows: Floats) -> None:
        self.emitted.append(rows.copy())


class Recorder:
    """A buffer is reused once the model's code lets go of its value. The program is valid while this lives."""

    def __init__(self, program: _native.Program, state_width: int) -> None:
        self.program = program
        self.exchange = Exchange()
        self._state_width = state_width
        self._operands: list[object] = []  # the program points into these
        self._unused: list[int] = []
        self._fresh = itertools.count()

    def _record(self, op: Callable[..., None], *arguments: object, width: int, outputs_only: bool = False) -> Value:
        buffer = self._unused.pop() if self._unused else next(self._fresh)
        out = Value(buffer, width, outputs_only)
        weakref.finalize(out, self._unused.append, buffer)
        op(*arguments, out)
        self._operands += [argument for argument in arguments if not isinstance(argument, Value)]
        return out

    def _map(self, op: Callable[..., None], x: Value, *arguments: object, width: int | None = None) -> Value:
        """Records an op whose output has the rows of `x`, and by default its width."""
        assert all(other.outputs_only == x.outputs_only for other in arguments if isinstance(other, Value))
        return self._record(op, x, *arguments, width=width or x.width, outputs_only=x.outputs_only)

    def embed(self, table: Matrix, first: int = 0) -> Value:
        return self._record(self.program.embed, table, first, width=table.inputs)

    def states(self) -> Value:
        return self.given(self.exchange.give, self._state_width)

    def emit(self, x: Value) -> None:
        self.visit(x, self.exchange.take)

    def given(self, fill: Callable[[Floats], None], width: int, outputs_only: bool = False) -> Value:
        """A value that the caller writes in each run."""
        return self._record(lambda out: self.program.visit(out, fill), width=width, outputs_only=outputs_only)

    def visit(self, x: Value, visitor: Callable[[Floats], None]) -> None:
        self.program.visit(x, visitor)

    def rotary(self, frequencies: Floats, scale: float) -> Value:
        return self._record(self.program.rotary, frequencies, scale, width=2 * len(frequencies))

    def add(self, a: Value, b: Value) -> Value:
        assert a.width == b.width
        return self._map(self.program.add, a, b)

    def multiply(self, a: Value, b: Value) -> Value:
        assert b.width in (a.width, 1)
        return self._map(self.program.multiply, a, b)

    def scale(self, x: Value, factor: float) -> Value:
        return self._map(self.program.scale, x, factor)

    def join(self, a: Value, b: Value) -> Value:
        return self._map(self.program.join, a, b, width=a.width + b.width)

    def columns(self, x: Value, start: int, stop: int) -> Value:
        assert 0 <= start < stop <= x.width
        return self._map(self.program.columns, x, start, width=stop - start)

    def norm(self, x: Value, weight: Floats, eps: float) -> Value:
        assert x.width % len(weight) == 0
        return self._map(self.program.norm, x, weight, eps)

    def linear(self, x: Value, matrix: Matrix) -> Value:
        assert x.width == matrix.inputs
        return self._map(self.program.linear, x, matrix, width=matrix.outputs)

    def activate(self, x: Value, rule: Activation) -> Value:
        return self._map(self.program.activate, x, _native_activation(rule))

    def gate(self, gate_up: Value, rule: Activation) -> Value:
        return self._map(self.program.gate, gate_up, _native_activation(rule), width=gate_up.width // 2)

    def experts(
        self, x: Value, logits: Value, experts: Sequence[Expert], routing: Routing, activation: Activation
    ) -> Value:
        gate_up = list(zip(*(expert.gate_up for expert in experts), strict=True))
        down = [expert.down for expert in experts]
        return self._map(self.program.experts, x, logits, gate_up, down, routing, _native_activation(activation))

    def attention(self, qkv: Value, cos_sin: Value, cache: Cache, rule: Attending) -> Value:
        stored_heads = 2 * cache.kv_heads if rule.stores else 0
        assert qkv.width == (rule.heads + stored_heads) * cache.head_dim
        assert cos_sin.width <= cache.head_dim
        return self._map(self.program.attention, qkv, cos_sin, cache, rule, width=rule.heads * cache.head_dim)

    def store(self, keys_values: Value, cos_sin: Value, cache: Cache, rule: Attending) -> None:
        assert keys_values.width == 2 * cache.kv_heads * cache.head_dim and not rule.heads
        assert cos_sin.width <= cache.head_dim
        self.program.store(keys_values, cos_sin, cache, rule)
        self._operands += [cache, rule]

    def convolve_block(self, x: Value, changes: Value, taps: Floats) -> Value:
        assert len(taps) % x.width == 0 and len(taps) % changes.width == 0 and not x.outputs_only
        return self._map(self.program.convolve_block, x, changes, taps)

    def convolve(self, x: Value, cache: Memory, taps: Floats, bias: Floats | None) -> Value:
        assert x.width == cache.channels
        return self._record(self.program.convolve, x, cache, taps, bias, width=x.width)

    def delta_net(self, x: Value, cache: Memory, rule: DeltaRule) -> Value:
        assert x.width == cache.channels + cache.heads * (cache.value_dim + 2)
        return self._record(self.program.delta_net, x, cache, rule, width=cache.heads * cache.value_dim)

    def outputs(self, x: Value) -> Value:
        return self._record(self.program.outputs, x, width=x.width, outputs_only=True)

    def all_reduce(self, x: Value, reduce: Reduce) -> Value:
        from torch import from_numpy

        self.program.visit(x, lambda rows: reduce(from_numpy(rows)))
        return x


def _native_activation(rule: Activation) -> _native.Activation:
    return _native.Activation(_native.Curve[rule.curve], rule.slope, rule.limit, rule.shift)
