"""The native CPU back end. A model's pass is recorded once, then replayed in one call for each batch.

Logits stay numpy arrays. A pass leaves the processor's caches cold, and even a slice of a torch
tensor then costs a tenth of a millisecond.
"""

import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from saguaro.arrays import Bytes, Doubles, Flags, Floats, Ints
from saguaro.errors import OptionError
from saguaro.forks import left_alone_by_forks
from saguaro.kv.batch import Batch
from saguaro.ops import _native
from saguaro.ops._native import Cache, Matrix, Memory, Value
from saguaro.ops.backend import Biases, Draws, Filter, Forward, Outputs, Penalties, Ranking
from saguaro.ops.blocks import QuantizedBlocks
from saguaro.ops.cpu_memory import Arena, zeros
from saguaro.ops.kinds import NATIVE
from saguaro.ops.recorder import Recorder
from saguaro.ops.rules import KvShape, StateShape
from saguaro.ops.state_arrays import HostStateArrays, StateArrays

if TYPE_CHECKING:
    from torch import Tensor


_PINNED: weakref.WeakValueDictionary[tuple[object, ...], _native.Machine] = weakref.WeakValueDictionary()


def _machine(isa: str, threads: int, cores: Sequence[int]) -> _native.Machine:
    """Models that take turns on the same cores share their threads, which then stay awake from pass to pass."""
    if not cores:
        return left_alone_by_forks(_native.Machine(isa, threads, []))
    key = (os.getpid(), isa, threads, tuple(cores))
    if machine := _PINNED.get(key):
        return machine
    return _PINNED.setdefault(key, left_alone_by_forks(_native.Machine(isa, threads, list(cores))))


def _tables(batch: Batch) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.int32], int]:
    return batch.rows, batch.pages, batch.slots, batch.page_size


class CpuBackend:
    """Batch-invariant: a row's logits are the same bits in any batch and on any number of threads."""

    kind = NATIVE
    state_arrays: StateArrays = HostStateArrays()

    def __init__(
        self,
        threads: int = 1,
        cores: Sequence[int] = (),
        isa: str | None = None,
        with_spare: tuple[int, Sequence[int]] | None = None,
    ) -> None:
        """`with_spare` has the threads and the cores to use inside `spare_cores`."""
        supported = _native.instruction_sets()
        self.isa = isa or os.environ.get("SAGUARO_CPU_ISA") or supported[0]
        if self.isa not in supported:
            raise OptionError(f"SAGUARO_CPU_ISA is {self.isa!r}, but this CPU runs {', '.join(supported)}")
        self._machine = _machine(self.isa, threads, cores)
        self._machine_with_spare = None if with_spare is None else _machine(self.isa, *with_spare)
        self._arena = Arena()
        self._units: dict[int, Bytes] = {}  # by a cache's identity, its memory as [page or state, byte]

    def matrix(self, weight: "Tensor | QuantizedBlocks", bias: "Tensor | None" = None) -> Matrix:
        from saguaro.ops.cpu_layout import pack

        packed = pack(weight, bias)
        panels = self._arena.take(*packed.panels.shape)
        panels[:] = packed.panels
        return packed._replace(panels=panels, bias=None if packed.bias is None else self.vector(packed.bias)).native()

    @staticmethod
    def holds(operand: object) -> bool:
        """Whether this is a matrix, a vector or a cache in this back end's form."""
        return isinstance(operand, Matrix | Cache | Memory | np.ndarray)

    def vector(self, values: ArrayLike) -> Floats:
        return np.asarray(values, np.float32).copy()

    def kv_cache(self, shape: KvShape, slots: int, dtype: str) -> Cache:
        cache = Cache(_native.Number[dtype], slots, shape.kv_heads, shape.head_dim)
        data = zeros(cache.bytes)
        cache.place(data)
        self._units[id(cache)] = data.reshape(-(-slots // _native.LANES), -1)
        return cache

    def state_cache(self, shape: StateShape, states: int, slots: int) -> Memory:
        memory = Memory(states, slots, *shape)
        data = zeros(4 * memory.floats)
        memory.place(data.view(np.float32))
        # The states come first, and a memory with no slots has nothing else.
        self._units[id(memory)] = data[: 4 * Memory(states, 0, *shape).floats].reshape(states, -1)
        return memory

    def read_units(self, cache: Cache | Memory, units: Sequence[int]) -> Bytes:
        return self._units[id(cache)][list(units)]

    def write_units(self, cache: Cache | Memory, units: Sequence[int], data: Bytes) -> None:
        self._units[id(cache)][list(units)] = data

    def copy_slots(self, caches: Sequence[Cache], sources: Sequence[int], destinations: Sequence[int]) -> None:
        self._machine.copy_slots(caches, sources, destinations)

    def fold(self, caches: Sequence[Memory], state: int, position: int, slots: Sequence[int]) -> None:
        self._machine.fold(caches, state, position, slots)

    def copy_states(self, caches: Sequence[Memory], sources: Sequence[int], destinations: Sequence[int]) -> None:
        self._machine.copy_states(caches, sources, destinations)

    def recorder(self) -> Recorder:
        return Recorder(_native.Program(self._machine), 0)

    def replay(self, recorder: Recorder, batch: Batch) -> None:
        """Runs a program that takes and gives its values by `Recorder.visit`, and so has no result."""
        nothing = np.empty((len(batch.rows), 1), np.float32)
        tables = (_tables(batch), _tables(batch.for_recent()))
        recorder.program.run(self._machine, *tables, batch.outputs, Value(-1, 1, False), nothing)

    def compile(self, forward: Forward, state_width: int = 0) -> Callable[[Batch], Outputs]:
        recorder = Recorder(_native.Program(self._machine), state_width)
        result: Value = forward(recorder)
        exchange = recorder.exchange

        def run(batch: Batch) -> Outputs:
            exchange.given = batch.states
            exchange.emitted = []
            rows = batch.outputs if result.outputs_only else batch.rows
            logits = np.empty((len(rows), result.width), np.float32)
            recorder.program.run(
                self._machine,
                _tables(batch),
                _tables(batch.for_recent()),
                batch.outputs,
                result,
                logits,
                batch.shortlist,
            )
            return Outputs(logits, np.concatenate(exchange.emitted, 1) if exchange.emitted else None)

        return run

    @contextmanager
    def spare_cores(self) -> Iterator[bool]:
        own = self._machine
        self._machine = self._machine_with_spare or own
        try:
            yield self._machine_with_spare is not None
        finally:
            self._machine = own

    def own_stream(self) -> AbstractContextManager[object]:
        return nullcontext()

    def spread(self, logits: Floats, tokens: Ints, vocab: int) -> Floats:
        out = np.empty((len(logits), vocab), np.float32)
        if len(logits):
            self._machine.spread(logits, tokens, out)
        return out

    def bias(self, logits: Floats, biases: Biases) -> None:
        for seq_index, (tokens, amounts) in enumerate(zip(biases.tokens, biases.amounts, strict=True)):
            rows = np.flatnonzero(biases.seq_indices == seq_index)
            # Adding a whole row takes about as long as picking out one token in thirty.
            if 30 * len(tokens) < logits.shape[1]:
                is_entry = tokens >= 0
                logits[rows[:, None], tokens[is_entry]] += amounts[is_entry]
            elif len(rows):
                whole = np.zeros(logits.shape[1] + 1, np.float32)  # the padding lands on the last entry
                whole[tokens] = amounts
                for row in rows.tolist():
                    logits[row] += whole[:-1]

    def penalize(self, logits: Floats, penalties: Penalties) -> None:
        self._machine.penalize(logits, *penalties)

    def keep(self, logits: Floats, rows: Ints, allowed: Flags) -> None:
        for row, own in zip(rows.tolist(), allowed, strict=True):
            logits[row] = np.where(own, logits[row], -np.inf)

    def cutoffs(self, logits: Floats, filters: Sequence[Filter]) -> Doubles:
        return np.array(self._machine.cutoffs(logits, filters))

    def normalizers(self, logits: Floats, rules: Sequence[tuple[float, float]]) -> list[float]:
        return self._machine.normalizers(logits, rules)

    def draw(self, logits: Floats, draws: Draws, count: int) -> Ranking:
        shape = (len(logits), count)
        ranking = Ranking(np.empty(shape, np.int64), np.empty(shape, np.float32))
        self._machine.draw(logits, *draws, *ranking)
        return ranking

    def top_k(self, logits: Floats, count: int) -> tuple[Ints, Floats]:
        return self.draw(logits, Draws.greedy(len(logits)), count)

    def draw_and_rank(self, logits: Floats, draws: Draws, count: int) -> tuple[Ints, Ranking]:
        return self.draw(logits, draws, 1).tokens[:, 0], self.draw(logits, draws.without_floors(), count)
