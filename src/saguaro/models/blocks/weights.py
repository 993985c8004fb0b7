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
# How a matrix is used, which decides how far it may be quantised:
# - "matrix": an ordinary projection.
# - "table": the embedding or the output head, which have a row for each token.
# - "exact": a projection that is never quantised, such as a router.
# - "lookup": a table that stays in the host's memory as float32, where rows are looked up outside a pass.
Kind = Literal["matrix", "table", "exact", "lookup"]


class Name(NamedTuple):
    """Names one tensor of a model, whatever the format of its files."""

    role: str
    layer: int | None = None  # None for a tensor outside the layers
    is_bias: bool = False

    @property
    def bias(self) -> "Name":
        return self._replace(is_bias=True)


EMBEDDING = Name("token_embd")
HEAD = Name("output")


class Part(NamedTuple):
    """A tensor, and what this rank takes of it. A matrix is [outputs, inputs]."""

    role: str
    shape: tuple[int, ...]  # of the whole tensor
    rows: Cut | None = None  # None takes all
    columns: Cut | None = None  # if the columns are cut, the ranks' products have to be summed

    @property
    def height(self) -> int:
        return sum(map(len, self.rows)) if self.rows else self.shape[0]

    @property
    def width(self) -> int:
        return sum(map(len, self.columns)) if self.columns else self.shape[1]


class Projection(tuple[Matrix, ...]):
    """The matrices of `Weights.projection`, with the name of its first part, by which adapters know it."""

    name: Name

    @staticmethod
    def of(name: Name, matrices: Projections) -> "Projection":
        projection = Projection(matrices)
        projection.name = name
        return projection


class Weights(ABC):
    """Hands a block its tensors. checkpoints/loader.py loads them, and models/inventory.py only lists them."""

    def __init__(self, hidden: int, eps: float, biased: frozenset[str], shard: Shard) -> None:
        self.hidden = hidden
        self.eps = eps
        self.biased = biased  # the roles that have a bias
        self.shard = shard
        self.layer: int | None = None
        self.of_routed_experts = False

    def of_layer(self, layer: int) -> Self:
        """A copy through which roles mean the tensors of that layer."""
        in_layer = copy.copy(self)
        in_layer.layer = layer
        return in_layer

    def of_experts(self) -> Self:
        """A copy for the routed experts, which may lie on another device than the rest of their layer."""
        routed = copy.copy(self)
        routed.of_routed_experts = True
        return routed

    def name(self, part: Part) -> Name:
        return Name(part.role, self.layer)

    @abstractmethod
    def vector(self, part: Part) -> Vector:
        """A small tensor, such as a norm's weight. A convolution's [channels, taps] comes as [tap][channel]."""

    def norm(self, part: Part) -> Vector:
        """The weight of a norm that is an op of its own."""
        return self.vector(part)

    @abstractmethod
    def bias(self, part: Part) -> Vector | None:
        """The bias of a convolution, if its role has one. A projection brings its own."""

    @abstractmethod
    def scalar(self, role: str) -> float:
        """The value of a tensor that holds one number."""

    @abstractmethod
    def table(self, part: Part) -> Floats:
        """A tensor as an array in the host's memory, in its own shape."""

    @abstractmethod
    def projection(self, *parts: Part, kind: Kind = "matrix") -> Projection:
        """Matrices that read the same input, fused with their biases so that their outputs lie side by side."""

    @abstractmethod
    def experts(self, count: int, chosen: int, gate: Part, up: Part, down: Part) -> Sequence[Expert]:
        """`count` experts, of which a token uses `chosen`. The parts have one expert's shapes."""

    @abstractmethod
    def head(self, part: Part, embedding: Matrix) -> Matrix:
        """The output matrix. That is the embedding itself, unless the model has a head of its own."""

    @abstractmethod
    def constant(self, values: Sequence[float]) -> Vector:
        """Numbers that come from the config and not from a tensor, in the back end's form."""

    def rounded(self, factor: float) -> float:
        """Rounds a factor to the type of the weights, as transformers does with Gemma's embedding scale."""
        return factor
