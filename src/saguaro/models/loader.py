"""Streams a checkpoint's tensors into a back end, at the precision asked for."""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from saguaro.models.blocks.weights import Kind, Part, Weights
from saguaro.models.checkpoint import Checkpoint
from saguaro.models.decoder import Decoder, build
from saguaro.models.precision import Precision
from saguaro.models.shard import WHOLE, Shard
from saguaro.models.weight_cache import WeightCache
from saguaro.ops.backend import Backend
from saguaro.ops.cpu import CpuBackend
from saguaro.ops.quantize import Blocks, quantize
from saguaro.ops.rules import Expert, Matrix, Projections, Vector

# Layers that load at once. Most of the time goes to touching new memory, and each holds temporary copies.
_MOST_THREADS = 4


def load_decoder(
    checkpoint: Checkpoint,
    backend: Backend,
    precision: Precision,
    advance: Callable[[int], None] = lambda parameters: None,
    shard: Shard = WHOLE,
) -> Decoder:
    """`advance` hears how many of this shard's parameters have been loaded since it was last called."""
    weights = _Loaded(checkpoint, backend, precision, shard, advance)
    with ThreadPoolExecutor(min(_MOST_THREADS, torch.get_num_threads())) as threads:
        steps = build(checkpoint.architecture, weights, threads.map)
    return Decoder(checkpoint.architecture, shard, precision.kv_dtype(checkpoint.dtype), steps)


class _Loaded(Weights):
    def __init__(
        self,
        checkpoint: Checkpoint,
        backend: Backend,
        precision: Precision,
        shard: Shard,
        advance: Callable[[int], None],
    ) -> None:
        shape = checkpoint.architecture
        super().__init__(shape.hidden, shape.eps, shape.biased, shard)
        self._checkpoint, self._backend, self._precision, self._advance = checkpoint, backend, precision, advance
        self._already_quantized = checkpoint.quantized_bits()
        self._cache = None
        if isinstance(backend, CpuBackend):
            self._cache = WeightCache(backend, f"{checkpoint.location.resolve()} {shard}", checkpoint.fingerprint)

    def vector(self, part: Part) -> Vector:
        values = self._read(part)
        values = values.dequantize() if isinstance(values, Blocks) else values
        return self._backend.vector(values.t().flatten())

    def bias(self, part: Part) -> Vector | None:
        return self._backend.vector(self._bias(part)) if part.role in self.biased else None

    def number(self, role: str) -> float:
        return float(self._read(Part(role, (1,))))

    def projection(self, *parts: Part, kind: Kind = "matrix") -> Projections:
        return self._matrices(parts, kind)

    def experts(self, count: int, chosen: int, gate: Part, up: Part, down: Part) -> Sequence[Expert]:
        return [
            Expert(self._matrices([gate, up], "matrix", expert), *self._matrices([down], "matrix", expert))
            for expert in range(count)
        ]

    def head(self, part: Part, embedding: Matrix) -> Matrix:
        return self.projection(part, kind="table")[0] if self._checkpoint.has_own_head() else embedding

    def constant(self, values: Sequence[float]) -> Vector:
        return self._backend.vector(torch.tensor(values))

    def rounded(self, factor: float) -> float:
        return float(torch.tensor(factor).to(self._precision.weight_dtype(self._checkpoint.dtype)))

    def _matrices(self, parts: Sequence[Part], kind: Kind, expert: int = 0) -> Projections:
        """Neighbours of one format become one matrix."""
        has_bias = kind != "table" and any(part.role in self.biased for part in parts)
        bias = torch.cat([self._bias(part, expert) for part in parts]) if has_bias else None
        bits = self._precision.bits(kind)
        if bits and self.name(parts[0]) not in self._already_quantized:
            matrices: Projections = (self._quantized(parts, bits, bias, expert),)
        else:
            read = (self._read(part, expert) for part in parts)
            runs = [self._stacked(list(run)) for _, run in itertools.groupby(read, _format)]
            shares = [None] * len(runs) if bias is None else bias.split([run.shape[0] for run in runs])
            matrices = tuple(map(self._backend.matrix, runs, shares))
        self._advance(sum(part.height * part.width for part in parts))
        return matrices

    def _quantized(self, parts: Sequence[Part], bits: int, bias: torch.Tensor | None, expert: int) -> Matrix:
        def blocks() -> Blocks:
            read = [self._read(part, expert) for part in parts]
            return quantize(read[0] if len(read) == 1 else torch.cat(read), bits)

        if self._cache is None:
            return self._backend.matrix(blocks(), bias)
        name = self._checkpoint.stored_name(self.name(parts[0])) + (f".{expert}" if expert else "")
        return self._cache.matrix(f"{name}.int{bits}", blocks, bias)

    def _read(self, part: Part, expert: int = 0) -> Any:
        return self._checkpoint.tensor(self.name(part), part.rows, part.columns, expert)

    def _bias(self, part: Part, expert: int = 0) -> torch.Tensor:
        """One that goes into a sum over the ranks is added by the first alone."""
        if part.role not in self.biased or (part.columns and self.shard.rank):
            return torch.zeros(part.height)
        return torch.as_tensor(self._checkpoint.tensor(self.name(part).bias, part.rows, None, expert)).float()

    def _stacked(self, parts: list[Any]) -> torch.Tensor | Blocks:
        if isinstance(parts[0], Blocks):
            return parts[0] if len(parts) == 1 else Blocks.stack(parts)
        weight: torch.Tensor = parts[0] if len(parts) == 1 else torch.cat(parts)
        return weight.to(self._precision.weight_dtype(weight.dtype))


def _format(weight: torch.Tensor | Blocks) -> object:
    return weight.format if isinstance(weight, Blocks) else weight.dtype
