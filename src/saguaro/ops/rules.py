"""The settings of ops, and the shapes of the caches that they use. csrc/kernels.h has the same fields in order."""

import math
from typing import Any, Literal, NamedTuple

# A back end's own forms of a weight matrix, a weight vector and one layer's cache.
Matrix = Any
Vector = Any
Cache = Any
# Several projections of one input. They are one matrix, unless a file has quantised them differently.
Projections = tuple[Matrix, ...]


class Activation(NamedTuple):
    """A gated MLP computes curve(min(gate, limit)) * (clamp(up, -limit, limit) + shift)."""

    curve: Literal["silu", "gelu", "sigmoid", "tanh"]  # GELU in its tanh form
    slope: float = 1.0  # of the sigmoid inside SiLU
    limit: float = math.inf
    shift: float = 0.0


SILU = Activation("silu")
GELU = Activation("gelu")
SIGMOID = Activation("sigmoid")
TANH = Activation("tanh")


CAUSAL = -1


class Attending(NamedTuple):
    """The settings of one layer's attention."""

    heads: int
    scale: float  # of the scores
    window: int = 0  # how many positions a row sees, its own included; 0 for all
    stores: bool = True  # if not, the input is only queries, and the cache is an earlier layer's
    query_norm: Vector | None = None  # RMS norms over each head
    key_norm: Vector | None = None
    value_norm: Vector | None = None
    eps: float = 0.0
    sinks: Vector | None = None  # for each head, a score that has no value
    growth: float = 0.0  # scores grow by 1 + growth * log(1 + position // growth_period)
    growth_period: int = 1
    block: int = CAUSAL  # otherwise a row sees the verified positions and this many more, wherever it lies itself


class Routing(NamedTuple):
    """How a row's router logits pick its experts and weigh them."""

    chosen: int  # how many experts a row uses
    is_sigmoid: bool = False  # of each logit, instead of a softmax over all
    renormalizes: bool = True  # the chosen weights are scaled to sum to one
    scale: float = 1.0
    selection_bias: Vector | None = None  # counts for the choice, but not for the weights
    expert_scales: Vector | None = None


class Expert(NamedTuple):
    gate_up: Projections
    down: Matrix


class DeltaRule(NamedTuple):
    """The gated delta net of Yang, Kautz and Hatamizadeh, arXiv 2412.06464."""

    taps: Vector  # of the convolution: [tap][channel], oldest first
    rates: Vector  # for each value head; the state decays by exp(rate * softplus(time + step_bias))
    step_bias: Vector
    norm: Vector  # over each head's output
    eps: float
    key_heads: int
    is_tiled: bool  # value heads take the key heads in turn, rather than in groups of neighbours


class KvShape(NamedTuple):
    """What an attention layer keeps for each slot."""

    kv_heads: int
    head_dim: int
    is_windowed: bool = False

    def slot_bytes(self, dtype: str) -> int:
        """In int8, each head's key and value have a float32 scale."""
        head_bytes = {"float32": 4 * self.head_dim, "float16": 2 * self.head_dim, "int8": self.head_dim + 4}
        return 2 * self.kv_heads * head_bytes[dtype]


class StateShape(NamedTuple):
    """What a recurrent layer keeps for each sequence: a convolution's last inputs, and a matrix for each head."""

    channels: int
    taps: int
    heads: int = 0
    key_dim: int = 0
    value_dim: int = 0

    @property
    def state_bytes(self) -> int:
        return 4 * (self.taps * self.channels + self.heads * self.key_dim * self.value_dim)

    @property
    def log_bytes(self) -> int:
        """For each row that is not yet verified."""
        return 4 * (self.channels + self.heads * (self.key_dim + self.value_dim + 1))
