"""The tensors that a model needs, found by building it with weights that only take note."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from saguaro.arrays import Floats
from saguaro.models.blocks.weights import EMBEDDING, HEAD, Kind, Name, Part, Projection, Weights
from saguaro.models.shard import WHOLE, Shard
from saguaro.ops.rules import Expert, Matrix


class Needed(NamedTuple):
    """What a checkpoint must hold for one role. Its `repr` is part of how the weight cache recognises a model."""

    shape: tuple[int, ...]
    kind: Kind = "exact"
    experts: int = 0  # how many tensors of that shape are stacked, one for each expert; 0 if it is no stack
    chosen: int = 0  # how many of those experts a token uses

    @property
    def size(self) -> int:
        return math.prod(self.shape) * (self.experts or 1)


class Inventory(Weights):
    def __init__(self, hidden: int, biased: frozenset[str], tied: bool, shard: Shard = WHOLE) -> None:
        super().__init__(hidden, 0.0, biased, shard)
        # What an adapter may change: each projection's parts, and each norm, by the first one's name.
        self.adaptable: dict[Name, tuple[Part, ...]] = {}
        self.tensors: dict[Name, Needed] = {}
        self._tied = tied

    def vector(self, part: Part) -> None:
        self.tensors[self.name(part)] = Needed(part.shape)

    def norm(self, part: Part) -> None:
        self.adaptable[self.name(part)] = (part,)
        self.vector(part)

    def bias(self, part: Part, experts: int = 0, chosen: int = 0) -> None:
        if part.role in self.biased:
            self.tensors[self.name(part).bias] = Needed(part.shape[:1], "exact", experts, chosen)

    def scalar(self, role: str) -> float:
        self.vector(Part(role, (1,)))
        return 1.0

    def table(self, part: Part) -> Floats:
        self.tensors[self.name(part)] = Needed(part.shape, "lookup")
        return np.broadcast_to(np.float32(0), part.shape)

    def projection(self, *parts: Part, kind: Kind = "matrix") -> Projection:
        for part in parts:
            self.tensors[self.name(part)] = Needed(part.shape, kind)
            if kind != "table":
                self.bias(part)
        name = self.name(parts[0])
        if kind != "table" or name in (EMBEDDING, HEAD):
            self.adaptable[name] = parts
        return Projection.of(name, (None,))

    def experts(self, count: int, chosen: int, gate: Part, up: Part, down: Part) -> Sequence[Expert]:
        for part in (gate, up, down):
            self.tensors[self.name(part)] = Needed(part.shape, "matrix", count, chosen)
            self.bias(part, count, chosen)
        return ()

    def head(self, part: Part, embedding: Matrix) -> None:
        if not self._tied:
            self.projection(part, kind="table")

    def constant(self, values: Sequence[float]) -> None:
        pass
