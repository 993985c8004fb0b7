"""The interface to all arithmetic. ops/reference.py defines what each op means."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from saguaro.arrays import Bytes, Doubles, Flags, Ints
from saguaro.kv.batch import Batch, OwnArray
from saguaro.ops.blocks import QuantizedBlocks
from saguaro.ops.kinds import BackendKind
from saguaro.ops.rules import (
    Activation,
    Attending,
    Cache,
    DeltaRule,
    Expert,
    KvShape,
    Matrix,
    Routing,
    StateShape,
    Vector,
)
from saguaro.ops.state_arrays import StateArrays

if TYPE_CHECKING:
    import torch
    from torch import Tensor

# Float32, [rows, vocab]: a numpy array or a torch tensor, whichever the back end makes without a copy.
# Callers use only what the two share: shape, indexing, arithmetic and tolist.
Logits = Any
# The lowest logit that each row's filters keep: float64, [rows], in the back end's own kind of array.
# On a GPU they stay on the device unless a caller asks for a list.
Floors = Any
# Token ids, [rows, depth], as a numpy array or a tensor on the back end's device.
Paths = Any
# A back end's handle to activations, [rows, width].
T = TypeVar("T")
# Replaces a tensor, in place, with its sum over the ranks.
Reduce = Callable[["Tensor"], None]


class Filter(NamedTuple):
    temperature: float
    top_k: int  # 0 or less keeps all
    top_p: float
    min_p: float


NO_FILTER = Filter(1.0, 0, 1.0, 0.0)


class Draws(NamedTuple):
    """How to draw from each row."""

    temperatures: Doubles  # scale the noise; 0 adds none
    floors: Floors  # a token with a lower logit cannot be drawn
    keys: NDArray[np.uint64]  # seed each row's noise; see ops/noise.py

    def without_floors(self) -> "Draws":
        return self._replace(floors=np.full(len(self.keys), -np.inf))

    @staticmethod
    def greedy(rows: int) -> "Draws":
        return Draws(np.zeros(rows), np.full(rows, -np.inf), np.zeros(rows, np.uint64))


class Penalties(NamedTuple):
    """A row is penalised for its sequence's history and for its own path. Both are padded with -1."""

    seq_indices: Ints  # [rows]: each row's sequence
    paths: Paths  # the tokens between the history and each row
    tokens: NDArray[np.int32]  # [sequences, width]: the distinct tokens of each history
    counts: NDArray[np.float32]  # how often each was generated; 0 if it is only in the prompt
    amounts: NDArray[np.float32]  # [sequences, 3]: the repetition, frequency and presence penalties


class Biases(NamedTuple):
    seq_indices: Ints  # [rows]: each row's list, or -1 for none
    tokens: Ints  # [lists, width]: distinct, and padded with -1
    amounts: NDArray[np.float32]


class Ranking(NamedTuple):
    """Each row's best tokens, best first. Where too few are left, the token is -1."""

    tokens: NDArray[np.int64]  # [rows, count]
    scores: NDArray[np.float32]


class Outputs(NamedTuple):
    logits: Logits
    states: OwnArray | None = None  # all that the pass emitted, side by side; padding rows may follow its own


class HostStage(Protocol):
    """A part of a split model's pass that the CPU runs, in the middle of another device's. See runtime/split."""

    has_only_output_rows: Sequence[bool]  # for each of its results

    def run(
        self,
        inputs: Sequence["Tensor"],
        rows: int,
        output_rows: int,
        device: "torch.device",
        outside_graph: Callable[[Callable[[], None]], None],
    ) -> list["Tensor"]:
        """The counts include any padding. `outside_graph` is given the work that a CUDA graph cannot hold."""


class Ops(Protocol[T]):
    """The ops of one pass over a batch. A back end may run them at once, or record them."""

    def embed(self, table: Matrix, first: int = 0) -> T:
        """The table holds the tokens from `first` on. Any other token gives zeros."""

    def states(self) -> T:
        """The hidden states that came with the batch."""

    def emit(self, x: T) -> None:
        """Hands hidden states to the caller, beside the logits. All that a pass emits have the same rows."""

    def rotary(self, frequencies: Vector, scale: float) -> T:
        """The cosines and sines of each row's position. Attention turns as many pairs as there are frequencies."""

    def add(self, a: T, b: T) -> T: ...
    def multiply(self, a: T, b: T) -> T:
        """`b` may be one column."""

    def scale(self, x: T, factor: float) -> T: ...
    def join(self, a: T, b: T) -> T:
        """The columns of `a`, then those of `b`."""

    def columns(self, x: T, start: int, stop: int) -> T: ...
    def norm(self, x: T, weight: Vector, eps: float) -> T:
        """The RMS norm of each run of columns that is as long as the weight."""

    def linear(self, x: T, matrix: Matrix) -> T: ...
    def activate(self, x: T, rule: Activation) -> T: ...
    def gate(self, gate_up: T, rule: Activation) -> T:
        """Activates the first half of the columns, and multiplies it by the second half."""

    def experts(self, x: T, logits: T, experts: Sequence[Expert], routing: Routing, activation: Activation) -> T:
        """Sends each row through the experts that its router `logits` pick, and sums their weighted outputs."""

    def attention(self, qkv: T, cos_sin: T, cache: Cache, rule: Attending) -> T:
        """Applies rope, writes the new keys and values to the cache, and attends to the slots that each row sees."""

    def store(self, keys_values: T, cos_sin: T, cache: Cache, rule: Attending) -> None:
        """Writes the cache as attention does, for a rule with no heads."""

    def convolve_block(self, x: T, changes: T, taps: Vector) -> T:
        """Each channel over the last rows of its block, which are the consecutive rows after the verified positions.

        `taps` lies as [tap][channel], newest first. Each row adds `changes` to them, as [tap][group of channels].
        """

    def convolve(self, x: T, cache: Cache, taps: Vector, bias: Vector | None) -> T:
        """Each channel over its last positions. `taps` lies as [tap][channel], oldest first."""

    def delta_net(self, x: T, cache: Cache, rule: DeltaRule) -> T:
        """`x` has the queries, keys, values and output gates, then each head's step size, then each head's time."""

    def outputs(self, x: T) -> T:
        """Keeps only the rows that want logits."""

    def all_reduce(self, x: T, reduce: Reduce) -> T: ...


# A model's pass, written over any back end's ops. It returns the logits.
Forward = Callable[[Ops[Any]], Any]


class ModelBackend(Protocol):
    """Holds weights and caches on one device, and compiles passes."""

    kind: BackendKind
    state_arrays: StateArrays

    def matrix(self, weight: "Tensor | QuantizedBlocks", bias: "Tensor | None" = None) -> Matrix:
        """Takes in a weight of [outputs, inputs], keeping no reference to it."""

    def vector(self, values: ArrayLike) -> Vector: ...

    def kv_cache(self, shape: KvShape, slots: int, dtype: str) -> Cache: ...

    def state_cache(self, shape: StateShape, states: int, slots: int) -> Cache: ...

    def copy_slots(self, caches: Sequence[Cache], sources: Sequence[int], destinations: Sequence[int]) -> None:
        """Adopts a path into KV caches. No slot is a source after it has been a destination."""

    def fold(self, caches: Sequence[Cache], state: int, position: int, slots: Sequence[int]) -> None:
        """Adopts a path that starts at `position` into a state of each recurrent layer."""

    def copy_states(self, caches: Sequence[Cache], sources: Sequence[int], destinations: Sequence[int]) -> None: ...

    def read_units(self, cache: Cache, units: Sequence[int]) -> Bytes:
        """A copy of these pages of a KV cache, or these states of a recurrent layer, as [unit, byte]."""

    def write_units(self, cache: Cache, units: Sequence[int], data: Bytes) -> None:
        """Puts back what `read_units` gave, perhaps in other places."""

    def spare_cores(self) -> AbstractContextManager[bool]:
        """Inside it, passes also use the cores that are set aside for a draft. It says whether there are any."""

    def compile(self, forward: Forward, state_width: int = 0) -> Callable[[Batch], Outputs]:
        """Turns a model's pass into a function from a batch to the logits of its output rows.

        Each row of a batch must bring a hidden state of `state_width`, unless that is 0.
        """

    def own_stream(self) -> AbstractContextManager[object]:
        """Inside it, this thread's work does not queue behind another's on the device."""


class SamplingBackend(Protocol):
    """Works on the logits that a pass gives, on the device where they lie."""

    def spread(self, logits: Logits, tokens: OwnArray, vocab: int) -> Logits:
        """Logits over another vocabulary, in which column i stands for `tokens[row, i]`, or with -1 for none.

        One row of tokens may serve for all. A token gets the highest of its columns, or minus infinity.
        Either argument may also be a numpy array.
        """

    def bias(self, logits: Logits, biases: Biases) -> None:
        """Adds an amount to each token of a row's list."""

    def penalize(self, logits: Logits, penalties: Penalties) -> None:
        """Applies the three penalties in place."""

    def keep(self, logits: Logits, rows: Ints, allowed: Flags) -> None:
        """Bans every other token in these rows. `allowed` is [rows, vocab]."""

    def cutoffs(self, logits: Logits, filters: Sequence[Filter]) -> Floors:
        """Each row's floor under min-p, then top-k, then top-p. Tied tokens stay or go together."""

    def normalizers(self, logits: Logits, rules: Sequence[tuple[float, float]]) -> list[float]:
        """For each (temperature, floor), the z with log p = (logit - z) / temperature above the floor."""

    def draw(self, logits: Logits, draws: Draws, count: int) -> Ranking:
        """Ranks by logit + temperature * Gumbel noise, so the first is a sample. Ties go to the lower id."""

    def draw_and_rank(self, logits: Logits, draws: Draws, count: int) -> tuple[Ints, Ranking]:
        """Each row's sample, and its ranking under the same noise but with no floor."""


class Backend(ModelBackend, SamplingBackend, Protocol):
    """All the arithmetic of one device."""

    def top_k(self, logits: Logits, count: int) -> tuple[OwnArray, OwnArray]:
        """The tokens and scores of a greedy `draw`, without waiting for the device."""
