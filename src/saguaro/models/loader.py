"""Streams a checkpoint's tensors into a back end, at the precision asked for."""

import itertools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from saguaro.models import architecture as names
from saguaro.models.checkpoint import Checkpoint
from saguaro.models.decoder import Decoder, Layer, Projections
from saguaro.models.shard import WHOLE, Shard
from saguaro.models.weight_cache import WeightCache
from saguaro.ops.backend import Backend, HeadNorm, Vector
from saguaro.ops.cpu import CpuBackend
from saguaro.ops.quantize import BLOCK, Blocks, quantize

# For the layers, and for the embedding and the head, whose errors reach the logits undamped.
_BITS = {"int8": (8, 8), "int4": (4, 8)}
# Layers that load at once. Most of the time goes to touching new memory, and each holds temporary copies.
_MOST_THREADS = 4


@dataclass(frozen=True)
class Precision:
    dtype: str = "auto"
    quantization: str = "none"

    def weight_dtype(self, stored: torch.dtype) -> torch.dtype:
        return stored if self.dtype == "auto" else getattr(torch, self.dtype)

    def kv_dtype(self, stored: torch.dtype) -> torch.dtype:
        """float16 has three more bits than bfloat16 where keys and values lie."""
        exact = self.quantization == "none" and self.weight_dtype(stored) == torch.float32
        return torch.float32 if exact else torch.float16

    def bits(self, is_table: bool) -> int | None:
        return _BITS[self.quantization][is_table] if self.quantization in _BITS else None

    def weight_bytes(self, checkpoint: Checkpoint) -> int:
        given = checkpoint.quantized_bits()

        def each(name: str) -> float:
            bits = self.bits(is_table=name in (names.EMBEDDING, names.HEAD))
            return given.get(name) or (bits + 16 / BLOCK if bits else 8 * self.weight_dtype(checkpoint.dtype).itemsize)

        return int(sum(math.prod(shape) * each(name) for name, shape in checkpoint.architecture.tensors().items()) / 8)

    def kv_bytes_per_token(self, checkpoint: Checkpoint, shard: Shard = WHOLE) -> int:
        shape = checkpoint.architecture
        size = self.kv_dtype(checkpoint.dtype).itemsize
        return 2 * shape.layers * shard.kv_heads(shape) * shape.head_dim * size


class _Reader:
    def __init__(
        self,
        checkpoint: Checkpoint,
        backend: Backend,
        precision: Precision,
        shard: Shard,
        advance: Callable[[int], None],
    ) -> None:
        self._checkpoint, self._backend, self._precision, self._advance = checkpoint, backend, precision, advance
        self._shard = shard
        self._shapes = checkpoint.architecture.tensors()
        self._cache = None
        if isinstance(backend, CpuBackend):
            self._cache = WeightCache(backend, f"{checkpoint.location.resolve()} {shard}", checkpoint.fingerprint)

    def vector(self, name: str) -> Vector:
        self._count([name])
        return self._backend.vector(self._dense([name]))

    def matrices(self, weights: list[str], biases: list[str], is_table: bool = False) -> Projections:
        """Neighbours of one format become one matrix."""
        self._count(weights + biases)
        bias = self._dense(biases) if biases else None
        if bits := self._precision.bits(is_table):

            def quantized() -> Blocks:
                return quantize(self._dense(weights), bits)

            if self._cache is None:
                return (self._backend.matrix(quantized(), bias),)
            return (self._cache.matrix(f"{weights[0]}.int{bits}", quantized, bias),)
        runs = [self._stacked(list(run)) for _, run in itertools.groupby(map(self._part, weights), _format)]
        shares = [None] * len(runs) if bias is None else bias.split([run.shape[0] for run in runs])
        return tuple(map(self._backend.matrix, runs, shares))

    def _part(self, name: str) -> Any:
        return self._checkpoint.tensor(name, self._shard.part(name, self._checkpoint.architecture))

    def _dense(self, tensors: list[str]) -> torch.Tensor:
        parts: list[torch.Tensor] = list(map(self._part, tensors))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _stacked(self, parts: list[Any]) -> torch.Tensor | Blocks:
        if isinstance(parts[0], Blocks):
            return parts[0] if len(parts) == 1 else Blocks.stack(parts)
        weight: torch.Tensor = parts[0] if len(parts) == 1 else torch.cat(parts)
        return weight.to(self._precision.weight_dtype(weight.dtype))

    def _count(self, tensors: list[str]) -> None:
        self._advance(sum(math.prod(self._shapes.get(name, [0])) for name in tensors))


def _format(weight: torch.Tensor | Blocks) -> object:
    return weight.format if isinstance(weight, Blocks) else weight.dtype


def load_decoder(
    checkpoint: Checkpoint,
    backend: Backend,
    precision: Precision,
    advance: Callable[[int], None] = lambda parameters: None,
    shard: Shard = WHOLE,
) -> Decoder:
    shape = checkpoint.architecture
    read = _Reader(checkpoint, backend, precision, shard, advance)

    def layer(prefix: str) -> Layer:
        def projection(*parts: str) -> Projections:
            biases = [f"{prefix}{part}.bias" for part in parts if shard.has_bias(part, shape)]
            return read.matrices([f"{prefix}{part}.weight" for part in parts], biases)

        head_norm = None
        if shape.head_norm:
            query, key = (read.vector(f"{prefix}self_attn.{part}_norm.weight") for part in "qk")
            head_norm = HeadNorm(query, key, shape.eps)
        return Layer(
            attention_norm=read.vector(f"{prefix}input_layernorm.weight"),
            qkv=projection(*names.QKV),
            head_norm=head_norm,
            attention_out=projection(names.ATTENTION_OUT)[0],
            mlp_norm=read.vector(f"{prefix}post_attention_layernorm.weight"),
            gate_up=projection(*names.GATE_UP),
            down=projection(names.DOWN)[0],
        )

    # The largest tensors go first, while their temporary copies have room.
    [embedding] = read.matrices([names.EMBEDDING], [], is_table=True)
    head = read.matrices([names.HEAD], [], is_table=True)[0] if checkpoint.has_own_head() else embedding
    with ThreadPoolExecutor(min(_MOST_THREADS, torch.get_num_threads())) as threads:
        layers = tuple(threads.map(layer, (f"model.layers.{index}." for index in range(shape.layers))))
    return Decoder(
        architecture=shape,
        shard=shard,
        kv_dtype=precision.kv_dtype(checkpoint.dtype),
        embedding=embedding,
        frequencies=backend.vector(torch.tensor(shape.rope.frequencies)),
        layers=layers,
        final_norm=read.vector(names.FINAL_NORM),
        head=head,
    )
