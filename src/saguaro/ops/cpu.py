"""The native CPU back end. A model's pass is recorded once, then replayed in one call for each batch.

Logits stay numpy arrays. A pass leaves the processor's caches cold, and even a slice of a torch
tensor then costs a tenth of a millisecond.
"""

import itertools
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, from_numpy

from saguaro.arrays import Doubles, Flags, Ints
from saguaro.errors import OptionError
from saguaro.kv.batch import Batch
from saguaro.ops import _native
from saguaro.ops._native import Matrix, Value
from saguaro.ops.backend import CacheShape, Draws, Filter, Forward, HeadNorm, Penalties, Ranking, Reduce
from saguaro.ops.cpu_layout import Arena, CpuCache, Format, Packed, pack_blocks, pack_dense, pad_outputs
from saguaro.ops.quantize import Blocks

Floats = NDArray[np.float32]


class Recorder:
    """Ops that append to a program. A buffer is reused once the model's code lets go of its value."""

    def __init__(self, program: _native.Program) -> None:
        self._program = program
        self._unused: list[int] = []
        self._fresh = itertools.count()

    def _record(self, op: Callable[..., None], *arguments: object, width: int, outputs_only: bool) -> Value:
        buffer = self._unused.pop() if self._unused else next(self._fresh)
        out = Value(buffer, width, outputs_only)
        weakref.finalize(out, self._unused.append, buffer)
        op(*arguments, out)
        return out

    def embed(self, table: Matrix, first: int = 0) -> Value:
        return self._record(self._program.embed, table, first, width=table.inputs, outputs_only=False)

    def rotary(self, frequencies: Floats, scale: float) -> Value:
        width = 2 * len(frequencies)
        return self._record(self._program.rotary, frequencies, scale, width=width, outputs_only=False)

    def add(self, a: Value, b: Value) -> Value:
        assert (a.width, a.outputs_only) == (b.width, b.outputs_only)
        return self._record(self._program.add, a, b, width=a.width, outputs_only=a.outputs_only)

    def norm(self, x: Value, weight: Floats, eps: float) -> Value:
        assert x.width == len(weight)
        return self._record(self._program.norm, x, weight, eps, width=x.width, outputs_only=x.outputs_only)

    def linear(self, x: Value, matrix: Matrix) -> Value:
        assert x.width == matrix.inputs
        return self._record(self._program.linear, x, matrix, width=matrix.outputs, outputs_only=x.outputs_only)

    def gate(self, gate_up: Value) -> Value:
        width = gate_up.width // 2
        return self._record(self._program.gate, gate_up, width=width, outputs_only=gate_up.outputs_only)

    def attention(self, qkv: Value, cos_sin: Value, cache: CpuCache, layer: int, norm: HeadNorm | None) -> Value:
        kv = cache.layers[layer]
        width = qkv.width - 2 * kv.kv_heads * kv.head_dim
        norms = norm or (None, None, 0.0)
        return self._record(self._program.attention, qkv, cos_sin, kv, *norms, width=width, outputs_only=False)

    def outputs(self, x: Value) -> Value:
        return self._record(self._program.outputs, x, width=x.width, outputs_only=True)

    def join(self, a: Value, b: Value) -> Value:
        return self._record(self._program.join, a, b, width=a.width + b.width, outputs_only=a.outputs_only)

    def all_reduce(self, x: Value, reduce: Reduce) -> Value:
        self._program.visit(x, lambda rows: reduce(from_numpy(rows)))
        return x


_PINNED: weakref.WeakValueDictionary[tuple[object, ...], _native.Machine] = weakref.WeakValueDictionary()


def _machine(isa: str, threads: int, cores: Sequence[int]) -> _native.Machine:
    """Models that take turns on the same cores share their threads, which then stay awake from pass to pass."""
    if not cores:
        return _native.Machine(isa, threads, [])
    key = (os.getpid(), isa, threads, tuple(cores))
    return _PINNED.get(key) or _PINNED.setdefault(key, _native.Machine(isa, threads, list(cores)))


class CpuBackend:
    """Batch-invariant: a row's logits are the same bits in any batch and on any number of threads."""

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
        self._wider = None if with_spare is None else _machine(self.isa, *with_spare)
        self.arena = Arena()

    def matrix(self, weight: Tensor | Blocks, bias: Tensor | None = None) -> Matrix:
        return self.adopt(self.pack(weight), bias)

    def pack(self, weight: Tensor | Blocks) -> Packed:
        outputs, inputs = weight.shape
        if isinstance(weight, Blocks):
            header = (weight.offsets is not None, weight.scales.itemsize == 4)
            format = Format(f"int{weight.bits}", weight.codes.shape[2], *header, outputs, inputs)
            return Packed(pack_blocks(weight, self.arena), format)
        format = Format(str(weight.dtype).removeprefix("torch."), 0, False, False, outputs, inputs)
        return Packed(pack_dense(weight, self.arena), format)

    def adopt(self, packed: Packed, bias: Tensor | None = None) -> Matrix:
        biases = None if bias is None else self.vector(pad_outputs(bias))
        return Matrix(packed.panels, biases, _native.Storage[packed.format.storage], *packed.format[1:])

    def vector(self, values: Tensor) -> Floats:
        return values.float().numpy().copy()

    def cache(self, shape: CacheShape) -> CpuCache:
        return CpuCache(shape)

    def copy_slots(self, cache: CpuCache, sources: Sequence[int], destinations: Sequence[int]) -> None:
        self._machine.copy_slots(cache.layers, sources, destinations)

    def compile(self, forward: Forward) -> Callable[[Batch], Floats]:
        program = _native.Program(self._machine)
        result: Value = forward(Recorder(program))

        def run(batch: Batch) -> Floats:
            rows = batch.outputs if result.outputs_only else batch.rows
            logits = np.empty((len(rows), result.width), np.float32)
            program.run(
                self._machine, batch.rows, batch.pages, batch.slots, batch.page_size, batch.outputs, result, logits
            )
            return logits

        return run

    @contextmanager
    def spare_cores(self) -> Iterator[bool]:
        own = self._machine
        self._machine = self._wider or own
        try:
            yield self._wider is not None
        finally:
            self._machine = own

    def own_stream(self) -> AbstractContextManager[object]:
        return nullcontext()

    def choose(self, scores: Doubles, groups: Ints, quotas: Ints) -> Flags:
        chosen = np.empty(len(scores), np.bool_)
        _native.choose(scores, groups, quotas, chosen)
        return chosen

    def bias(self, logits: Floats, rows: Ints, tokens: Ints, amounts: Floats) -> None:
        logits[rows[:, None], tokens] += amounts

    def penalize(self, logits: Floats, penalties: Penalties) -> None:
        self._machine.penalize(logits, *penalties)

    def keep(self, logits: Floats, row: int, allowed: NDArray[np.bool_]) -> None:
        logits[row] = np.where(allowed, logits[row], -np.inf)

    def cutoffs(self, logits: Floats, filters: Sequence[Filter]) -> list[float]:
        return self._machine.cutoffs(logits, filters)

    def normalizers(self, logits: Floats, rules: Sequence[tuple[float, float]]) -> list[float]:
        return self._machine.normalizers(logits, rules)

    def draw(self, logits: Floats, draws: Draws, count: int) -> Ranking:
        shape = (len(logits), count)
        ranking = Ranking(np.empty(shape, np.int64), np.empty(shape, np.float32))
        self._machine.draw(logits, *draws, *ranking)
        return ranking
