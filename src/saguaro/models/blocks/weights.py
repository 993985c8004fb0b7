"""How a block asks for its weights. One implementation loads them, and another only takes an inventory."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

from saguaro.arrays import Floats
from saguaro.models.shard import Shard
from saguaro.ops.rules import Expert, Matrix, Projections, Vector

# Runs of indices along one dimension, in order.
Cut = Sequence[range]
# A table has a row for each token. An exact matrix is never quantised, nor is one that the host looks rows up in.
Kind = Literal["matrix", "table", "exact", "lookup"]


class Name(NamedTuple):
    role: str
    layer: int | None = None
    is_bias: bool = False

    @property
    def bias(self) -> "Name":
        return self._replace(is_bias=True)


EMBEDDING, HEAD = Name("token_embd"), Name("output")


class Part(NamedTuple):
    """A tensor, and what this rank takes of it. A matrix is [outputs, inputs]."""

    role: str
    shape: tuple[int, ...]
    rows: Cut | None = None
    columns: Cut | None = None  # such a product is summed over the ranks

    @property
    def height(self) -> int:
        return sum(map(len, self.rows)) if self.rows else self.shape[0]

    @property
    def width(self) -> int:
        return sum(map(len, self.columns)) if self.columns else self.shape[1]


class Weights(ABC):
    def __init__(self, hidden: int, eps: float, biased: frozenset[str], shard: Shard) -> None:
        self.hidden = hidden
        self.eps = eps
        self.biased = biased  # the roles that have a bias
        self.shard = shard
        self.layer: int | None = None

    def of_layer(self, layer: int) -> Self:
        own = copy.copy(self)
        own.layer = layer
        return own

    def name(self, part: Part) -> Name:
        return Name(part.role, self.layer)

    @abstractmethod
    def vector(self, part: Part) -> Vector:
        """A convolution's [channels, taps] comes as [tap][channel]."""

    @abstractmethod
    def bias(self, part: Part) -> Vector | None:
        """For a tensor that is no projection."""

    @abstractmethod
    def number(self, role: str) -> float: ...

    @abstractmethod
    def table(self, part: Part) -> Floats:
        """In the host's memory, in its own shape."""

    @abstractmethod
    def projection(self, *parts: Part, kind: Kind = "matrix") -> Projections:
        """Their outputs side by side, with their biases."""

    @abstractmethod
    def experts(self, count: int, chosen: int, gate: Part, up: Part, down: Part) -> Sequence[Expert]:
        """The parts have one expert's shapes."""

    @abstractmethod
    def head(self, part: Part, embedding: Matrix) -> Matrix:
        """The embedding itself, unless the model has a head of its own."""

    @abstractmethod
    def constant(self, values: Sequence[float]) -> Vector: ...

    def rounded(self, factor: float) -> float:
        """As the weights' type holds it."""
        return factor
