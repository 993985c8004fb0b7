"""Gives a model's blocks their weights: mapped from the weight cache on a CPU, and otherwise converted into memory."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from saguaro.arrays import Floats
from saguaro.checkpoints import weight_file
from saguaro.checkpoints.adapter_weights import load_adapter
from saguaro.checkpoints.checkpoint import Checkpoint
from saguaro.checkpoints.precision import Precision
from saguaro.checkpoints.weight_cache import CacheEntry
from saguaro.models.architecture import Decoder, Steps
from saguaro.models.blocks.weights import Kind, Part, Projection, Weights
from saguaro.models.shard import WHOLE, Shard
from saguaro.models.split import UNSPLIT, Split
from saguaro.ops.backend import ModelBackend
from saguaro.ops.rules import Expert, Matrix, Projections, Vector

if TYPE_CHECKING:
    from saguaro.checkpoints.conversion import Converted, Converter


# How many layers are converted at once. More would gain little, since most of the time goes to touching new memory,
# and each holds temporary copies.
_MAX_THREADS = 4

Advance = Callable[[int], None]
ToNumbers = Callable[["Converter"], ArrayLike]
ToMatrices = Callable[["Converter"], "list[Converted]"]


def load_decoder(
    checkpoint: Checkpoint,
    backend: ModelBackend,
    precision: Precision,
    advance: Advance = lambda parameters: None,
    shard: Shard = WHOLE,
    split: Split = UNSPLIT,
    host: ModelBackend | None = None,
) -> Decoder:
    """`advance` hears how many of this shard's parameters have been converted since it was last called.

    `host` is the CPU's back end, for a split model.
    """
    checkpoint.fetch(before_download=lambda: None)

    def converter() -> "Converter":
        from saguaro.checkpoints.conversion import Converter

        return Converter(checkpoint, precision, shard)

    def build(main: _Side, other: _Side | None = None) -> Steps:
        weights = _LoadedWeights(checkpoint, shard, advance, main, other or main, split)
        with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as threads:
            return checkpoint.architecture.build(weights, threads.map if main.store.converts else map)

    def side_of(own: ModelBackend) -> _Side:
        """The weight cache has the whole model, so it serves any split."""
        file = None
        if own.kind.maps_weights and checkpoint.is_worth_caching:
            entry = CacheEntry(checkpoint, precision, shard)
            file = entry.open() or entry.fill(lambda writer: build(_Side(own, _WritingStore(converter(), writer))))
        return _Side(own, _MappedStore(file) if file else _MemoryStore(converter(), own))

    steps = build(side_of(backend), side_of(host) if host else None)
    is_quantized = checkpoint.is_quantized or precision.quantization != "none"
    adapters = {
        name: load_adapter(adapter, shard, split, backend, host or backend, is_quantized)
        for name, adapter in checkpoint.adapters.items()
    }
    return Decoder(checkpoint.architecture, shard, precision.kv_dtype(checkpoint.dtype), steps, split, adapters)


class _Store(Protocol):
    """Where weights come from.

    Each is asked for with both its key in the weight cache and a function that converts it from the checkpoint.
    A store uses whichever it needs.
    """

    converts: bool  # whether it reads the checkpoint, which is slow enough for threads and a progress bar

    def numbers(self, key: str, convert: ToNumbers) -> Floats: ...
    def matrices(self, key: str, convert: ToMatrices) -> Projections: ...


class _MemoryStore:
    """Converts each weight, and gives it to the back end."""

    converts = True

    def __init__(self, converter: "Converter", backend: ModelBackend) -> None:
        self._converter = converter
        self._backend = backend

    def numbers(self, key: str, convert: ToNumbers) -> Floats:
        return np.asarray(convert(self._converter), np.float32).reshape(-1)

    def matrices(self, key: str, convert: ToMatrices) -> Projections:
        return tuple(self._backend.matrix(*one) for one in convert(self._converter))


class _WritingStore:
    """Writes each weight to the weight cache, and keeps nothing. The pass that is built over it is never run."""

    converts = True

    def __init__(self, converter: "Converter", writer: weight_file.Writer) -> None:
        self._converter = converter
        self._writer = writer

    def numbers(self, key: str, convert: ToNumbers) -> Floats:
        numbers = np.asarray(convert(self._converter), np.float32).reshape(-1)
        self._writer.add_numbers(key, numbers)
        return numbers

    def matrices(self, key: str, convert: ToMatrices) -> Projections:
        from saguaro.ops.cpu_layout import pack

        packed = [pack(*one) for one in convert(self._converter)]
        self._writer.add_matrices(key, packed)
        return (None,) * len(packed)


class _MappedStore:
    """Points into a file of the weight cache."""

    converts = False

    def __init__(self, file: weight_file.WeightFile) -> None:
        self._file = file

    def numbers(self, key: str, convert: ToNumbers) -> Floats:
        return self._file.numbers(key)

    def matrices(self, key: str, convert: ToMatrices) -> Projections:
        return tuple(packed.native() for packed in self._file.matrices(key))


class _Side(NamedTuple):
    """One of the devices of a split model, or the only one of any other."""

    backend: ModelBackend
    store: _Store


class _LoadedWeights(Weights):
    """Answers the blocks from a store. Its keys are part of the weight cache's format."""

    def __init__(
        self, checkpoint: Checkpoint, shard: Shard, advance: Advance, main: _Side, host: _Side, split: Split
    ) -> None:
        architecture = checkpoint.architecture
        super().__init__(architecture.hidden, architecture.eps, architecture.biased, shard)
        self._checkpoint = checkpoint
        self._advance = advance
        self._main = main
        self._host = host
        self._split = split

    def vector(self, part: Part) -> Vector:
        return self._side(part.role).backend.vector(self._numbers(part))

    def bias(self, part: Part) -> Vector | None:
        if part.role not in self.biased:
            return None
        name = self.name(part)
        backend, store = self._side(part.role)
        return backend.vector(store.numbers(f"{self._key(part)} bias", lambda converter: converter.bias(name, part)))

    def scalar(self, role: str) -> float:
        return float(self._numbers(Part(role, (1,)))[0])

    def table(self, part: Part) -> Floats:
        numbers = self._host.store.numbers(self._key(part), lambda converter: converter.table(self.name(part), part))
        return numbers.reshape(part.shape)

    def projection(self, *parts: Part, kind: Kind = "matrix") -> Projection:
        return Projection.of(self.name(parts[0]), self._matrices(parts, kind))

    def experts(self, count: int, chosen: int, gate: Part, up: Part, down: Part) -> Sequence[Expert]:
        return [
            Expert(self._matrices([gate, up], "matrix", expert), *self._matrices([down], "matrix", expert))
            for expert in range(count)
        ]

    def head(self, part: Part, embedding: Matrix) -> Matrix:
        [has_own] = self._host.store.numbers("has own head", lambda _: self._checkpoint.has_own_head())
        return self.projection(part, kind="table")[0] if has_own else embedding

    def constant(self, values: Sequence[float]) -> Vector:
        return self._side("").backend.vector(np.array(values, np.float32))

    def rounded(self, factor: float) -> float:
        return float(self._host.store.numbers(f"rounded {factor}", lambda converter: converter.rounded(factor))[0])

    def _side(self, role: str) -> _Side:
        tied = self._checkpoint.architecture.tied
        return self._host if self._split.has_on_host(role, self.layer, self.of_routed_experts, tied) else self._main

    def _key(self, *parts: Part) -> str:
        return " ".join([str(self.layer), *(part.role for part in parts)])

    def _numbers(self, part: Part) -> Floats:
        store = self._side(part.role).store
        return store.numbers(self._key(part), lambda converter: converter.vector(self.name(part), part))

    def _matrices(self, parts: Sequence[Part], kind: Kind, expert: int = 0) -> Projections:
        key = f"{self._key(*parts)} {expert}"
        store = self._side(parts[0].role).store
        matrices = store.matrices(key, lambda converter: converter.matrices(self.layer, parts, kind, expert))
        if store.converts:
            self._advance(sum(part.height * part.width for part in parts))
        return matrices
