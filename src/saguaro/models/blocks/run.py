"""`Run`, the context that every step of one forward pass is given, and the simplest steps."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from saguaro.models.aux_states import NO_AUX_LAYERS, AuxLayers
from saguaro.models.blocks.extras import Apply, ExtraSteps
from saguaro.models.blocks.weights import Name, Part, Projection, Weights
from saguaro.models.rope import Rope
from saguaro.ops.backend import Ops, Reduce
from saguaro.ops.rules import Cache, Vector

# A back end's handle to activations, [rows, width].
Value = Any


@dataclass
class Run:
    """One forward pass. A pass starts with every row of the batch, and ends with the rows that want logits."""

    ops: Ops[Value]
    caches: Mapping[int, Cache]  # by layer
    reduce: Reduce | None = None  # sums over the ranks; None if there is only one
    aux_layers: AuxLayers = NO_AUX_LAYERS  # the hidden states that the pass emits for a drafter
    extras: ExtraSteps | None = None
    has_only_output_rows: bool = False
    _cos_sin: dict[Rope, Value] = field(default_factory=dict)

    def project(self, x: Value, matrices: Projection) -> Value:
        """Multiplies `x` by each matrix, and puts the products side by side."""
        products = self.concatenate([self.ops.linear(x, matrix) for matrix in matrices])
        return self.adapted(matrices.name, products, lambda matrix: self.ops.linear(x, matrix))

    def adapted(self, name: Name, output: Value, apply: Apply) -> Value:
        """An op's output, as the rows' adapters change it. `apply` does the op with another weight."""
        return self.extras.adapted(name, output, apply) if self.extras else output

    def concatenate(self, parts: list[Value]) -> Value:
        return functools.reduce(self.ops.join, parts)

    def all_reduce(self, part: Value) -> Value:
        """Sums every rank's part."""
        return part if self.reduce is None else self.ops.all_reduce(part, self.reduce)

    def scale(self, x: Value, factor: float) -> Value:
        return x if factor == 1 else self.ops.scale(x, factor)

    def keep_output_rows(self, *values: Value) -> list[Value]:
        """Drops the rows that want no logits, from these values and from the rest of the pass."""
        self.has_only_output_rows = True
        if self.extras:
            self.extras.keep_output_rows()
        return [self.ops.outputs(value) for value in values]

    def remaining_rows(self, x: Value) -> Value:
        """Cuts a value that has every row of the batch down to the rows that the pass still has."""
        return self.ops.outputs(x) if self.has_only_output_rows else x

    def cos_sin(self, rope: Rope, frequencies: Vector) -> Value:
        """Computes the rotary embedding of each row's position, once for all the layers that share a rope."""
        if rope not in self._cos_sin:
            usual = self.ops.rotary(frequencies, rope.scale)
            self._cos_sin[rope] = self.extras.with_angles(usual) if self.extras else usual
        return self.remaining_rows(self._cos_sin[rope])


# A block's arithmetic, with its weights bound: from the block's input to its output.
Step = Callable[[Run, Value], Value]


class MixerSteps(NamedTuple):
    """A mixer's step, and the projection after it. Rows that want no logits may be dropped between the two."""

    mix: Step
    out: Projection


def build_norm(weights: Weights, role: str, width: int | None = None) -> Step:
    """An RMS norm, by default over the whole residual stream."""
    part = Part(role, (width or weights.hidden,))
    weight = weights.norm(part)
    name, eps = weights.name(part), weights.eps
    return lambda run, x: run.adapted(name, run.ops.norm(x, weight, eps), lambda own: run.ops.norm(x, own, eps))


def unchanged(run: Run, x: Value) -> Value:
    return x
