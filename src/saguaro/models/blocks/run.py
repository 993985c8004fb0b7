"""What the steps of one pass share."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from saguaro.models.blocks.weights import Part, Weights
from saguaro.models.rope import Rope
from saguaro.models.taps import NO_TAPS, Taps
from saguaro.ops.backend import Ops, Reduce
from saguaro.ops.rules import Cache, Projections, Vector

# A back end's handle to activations, [rows, width].
Value = Any


@dataclass
class Run:
    ops: Ops[Value]
    caches: Mapping[int, Cache]  # by layer
    reduce: Reduce | None = None  # sums over the shards
    taps: Taps = NO_TAPS
    is_narrow: bool = False  # only the rows that want logits are left
    _angles: dict[Rope, Value] = field(default_factory=dict)

    def project(self, x: Value, matrices: Projections) -> Value:
        return self.joined([self.ops.linear(x, matrix) for matrix in matrices])

    def joined(self, parts: list[Value]) -> Value:
        return functools.reduce(self.ops.join, parts)

    def total(self, part: Value) -> Value:
        """The sum over the ranks."""
        return part if self.reduce is None else self.ops.all_reduce(part, self.reduce)

    def scale(self, x: Value, factor: float) -> Value:
        return x if factor == 1 else self.ops.scale(x, factor)

    def narrowed(self, *values: Value) -> list[Value]:
        """From here on, only the rows that want logits are left."""
        self.is_narrow = True
        return [self.ops.outputs(value) for value in values]

    def remaining(self, x: Value) -> Value:
        """Of a value that has every row, the rows that are left."""
        return self.ops.outputs(x) if self.is_narrow else x

    def angles(self, rope: Rope, frequencies: Vector) -> Value:
        if rope not in self._angles:
            self._angles[rope] = self.ops.rotary(frequencies, rope.scale)
        return self.remaining(self._angles[rope])


Step = Callable[[Run, Value], Value]


class Mixing(NamedTuple):
    """A mixer's step, and the projection after it. Rows that want no logits may be dropped between the two."""

    mix: Step
    out: Projections


def build_norm(weights: Weights, role: str, width: int | None = None) -> Step:
    weight = weights.vector(Part(role, (width or weights.hidden,)))
    eps = weights.eps
    return lambda run, x: run.ops.norm(x, weight, eps)


def unchanged(run: Run, x: Value) -> Value:
    return x
