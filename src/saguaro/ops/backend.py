"""The interface to all arithmetic. ops/reference.py defines what each op means."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from saguaro.kv.batch import Batch
from saguaro.ops.quantize import Blocks

# A back end's own forms of a weight matrix, a weight vector and a KV cache.
Matrix = Any
Vector = Any
Cache = Any
# Float32, [rows, vocab]: a numpy array or a torch tensor, whichever the back end makes without a copy.
# Callers use only what the two share: shape, indexing, arithmetic and tolist.
Logits = Any
# Its handle to activations, [rows, width].
T = TypeVar("T")
# Replaces a tensor, in place, with its sum over the ranks.
Reduce = Callable[[torch.Tensor], None]


class CacheShape(NamedTuple):
    layers: int
    slots: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype


class HeadNorm(NamedTuple):
    """RMS norms over each query head and each key head."""

    query: Vector
    key: Vector
    eps: float


class Filter(NamedTuple):
    temperature: float
    top_k: int  # 0 or less keeps all
    top_p: float
    min_p: float


class Draw(NamedTuple):
    temperature: float  # scales the noise; 0 adds none
    floor: float  # lower logits are out
    key: int  # names the noise; see ops/noise.py


class Ranking(NamedTuple):
    """Each row's best tokens, best first. Where too few are left, the token is -1."""

    tokens: NDArray[np.int64]  # [rows, count]
    scores: NDArray[np.float32]


class Ops(Protocol[T]):
    """The ops of one pass over a batch. A back end may run them at once, or record them."""

    def embed(self, table: Matrix, first: int = 0) -> T:
        """The table holds the tokens from `first` on. Any other token gives zeros."""

    def rotary(self, frequencies: Vector, scale: float) -> T: ...
    def add(self, a: T, b: T) -> T: ...
    def join(self, a: T, b: T) -> T: ...
    def norm(self, x: T, weight: Vector, eps: float) -> T: ...
    def linear(self, x: T, matrix: Matrix) -> T: ...
    def gate(self, gate_up: T) -> T: ...
    def attention(self, qkv: T, cos_sin: T, cache: Cache, layer: int, norm: HeadNorm | None) -> T: ...
    def outputs(self, x: T) -> T: ...
    def all_reduce(self, x: T, reduce: Reduce) -> T: ...


Forward = Callable[[Ops[Any]], Any]


class Backend(Protocol):
    def matrix(self, weight: torch.Tensor | Blocks, bias: torch.Tensor | None = None) -> Matrix:
        """Takes in a weight of [outputs, inputs], keeping no reference to it."""

    def vector(self, values: torch.Tensor) -> Vector: ...

    def cache(self, shape: CacheShape) -> Cache: ...

    def copy_slots(self, cache: Cache, sources: Sequence[int], destinations: Sequence[int]) -> None: ...

    def compile(self, forward: Forward) -> Callable[[Batch], Logits]:
        """Turns a model's pass into a function from a batch to the logits of its output rows."""

    def own_stream(self) -> AbstractContextManager[object]:
        """Inside it, this thread's work does not queue behind another's on the device."""

    def put(self, logits: Logits, row: int, tokens: NDArray[np.int64], values: NDArray[np.float32]) -> None:
        """Overwrites some logits of one row."""

    def keep(self, logits: Logits, row: int, allowed: NDArray[np.bool_]) -> None:
        """Bans every other token in one row."""

    def cutoffs(self, logits: Logits, filters: Sequence[Filter]) -> list[float]:
        """Each row's floor under min-p, then top-k, then top-p. Tied tokens stay or go together."""

    def normalizers(self, logits: Logits, rules: Sequence[tuple[float, float]]) -> list[float]:
        """For each (temperature, floor), the z with log p = (logit - z) / temperature above the floor."""

    def draw(self, logits: Logits, rules: Sequence[Draw], count: int) -> Ranking:
        """Ranks by logit + temperature * Gumbel noise, so the first is a sample. Ties go to the lower id."""
