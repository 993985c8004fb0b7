"""Gives a model's blocks their weights: mapped from the weight cache on a CPU, and otherwise converted into memory."""

import logging
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import ArrayLike

from saguaro.arrays import Floats
from saguaro.checkpoints import weight_file
from saguaro.checkpoints.checkpoint import Checkpoint
from saguaro.checkpoints.precision import Precision
from saguaro.checkpoints.weight_cache import CacheEntry
from saguaro.models.architecture import Steps
from saguaro.models.blocks.weights import Kind, Part, Weights
from saguaro.models.decoder import Decoder
from saguaro.models.shard import WHOLE, Shard
from saguaro.ops.backend import ModelBackend
from saguaro.ops.rules import Expert, Matrix, Projections, Vector

if TYPE_CHECKING:
    from saguaro.checkpoints.conversion import Converted, Converter

logger = logging.getLogger(__name__)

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
) -> Decoder:
    """`advance` hears how many of this shard's parameters have been converted since it was last called."""
    checkpoint.fetch(before_download=lambda: None)
    loading = _Loading(checkpoint, backend, precision, shard, advance)
    file = None
    if backend.kind.maps_weights and checkpoint.is_worth_caching:
        file = loading.open_or_fill_cache()
    store: _Store = _MappedStore(file) if file else _MemoryStore(loading.converter(), backend)
    steps = loading.build(store)
    return Decoder(checkpoint.architecture, shard, precision.kv_dtype(checkpoint.dtype), steps)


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


class _Loading:
    """The loading of one rank's share of a checkpoint."""

    def __init__(
        self, checkpoint: Checkpoint, backend: ModelBackend, precision: Precision, shard: Shard, advance: Advance
    ) -> None:
        self.checkpoint = checkpoint
        self.backend = backend
        self.shard = shard
        self.advance = advance
        self._precision = precision

    def converter(self) -> "Converter":
        from saguaro.checkpoints.conversion import Converter

        return Converter(self.checkpoint, self._precision, self.shard)

    def open_or_fill_cache(self) -> weight_file.WeightFile | None:
        """Opens the model's file in the weight cache, after writing it if need be. None if it cannot be written."""
        entry = CacheEntry(self.checkpoint, self._precision, self.shard)
        if file := entry.open():
            return file
        try:
            with entry.writing() as writer:
                self.build(_WritingStore(self.converter(), writer))
        except OSError as error:
            logger.warning("The converted weights cannot be kept for the next start: %s.", error)
            return None
        return entry.open()

    def build(self, store: _Store) -> Steps:
        with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as threads:
            return self.checkpoint.architecture.build(
                _LoadedWeights(self, store), threads.map if store.converts else map
            )


class _LoadedWeights(Weights):
    """Answers the blocks from a store. Its keys are part of the weight cache's format."""

    def __init__(self, loading: _Loading, store: _Store) -> None:
        architecture = loading.checkpoint.architecture
        super().__init__(architecture.hidden, architecture.eps, architecture.biased, loading.shard)
        self._loading = loading
        self._backend = loading.backend
        self._store = store

    def vector(self, part: Part) -> Vector:
        return self._backend.vector(self._numbers(part))

    def bias(self, part: Part) -> Vector | None:
        if part.role not in self.biased:
            return None
        name = self.name(part)
        numbers = self._store.numbers(f"{self._key(part)} bias", lambda converter: converter.bias(name, part))
        return self._backend.vector(numbers)

    def scalar(self, role: str) -> float:
        return float(self._numbers(Part(role, (1,)))[0])

    def table(self, part: Part) -> Floats:
        numbers = self._store.numbers(self._key(part), lambda converter: converter.table(self.name(part), part))
        return numbers.reshape(part.shape)

    def projection(self, *parts: Part, kind: Kind = "matrix") -> Projections:
        return self._matrices(parts, kind)

    def experts(self, count: int, chosen: int, gate: Part, up: Part, down: Part) -> Sequence[Expert]:
        return [
            Expert(self._matrices([gate, up], "matrix", expert), *self._matrices([down], "matrix", expert))
            for expert in range(count)
        ]

    def head(self, part: Part, embedding: Matrix) -> Matrix:
        [has_own] = self._store.numbers("has own head", lambda _: self._loading.checkpoint.has_own_head())
        return self.projection(part, kind="table")[0] if has_own else embedding

    def constant(self, values: Sequence[float]) -> Vector:
        return self._backend.vector(np.array(values, np.float32))

    def rounded(self, factor: float) -> float:
        return float(self._store.numbers(f"rounded {factor}", lambda converter: converter.rounded(factor))[0])

    def _key(self, *parts: Part) -> str:
        return " ".join([str(self.layer), *(part.role for part in parts)])

    def _numbers(self, part: Part) -> Floats:
        return self._store.numbers(self._key(part), lambda converter: converter.vector(self.name(part), part))

    def _matrices(self, parts: Sequence[Part], kind: Kind, expert: int = 0) -> Projections:
        key = f"{self._key(*parts)} {expert}"
        matrices = self._store.matrices(key, lambda converter: converter.matrices(self.layer, parts, kind, expert))
        if self._store.converts:
            self._loading.advance(sum(part.height * part.width for part in parts))
        return matrices
