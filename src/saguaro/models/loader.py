"""Streams a checkpoint's tensors into a back end, at the precision asked for."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from saguaro.models import architecture as names
from saguaro.models.checkpoint import Checkpoint
from saguaro.models.decoder import Decoder, Layer
from saguaro.models.shard import WHOLE, Shard
from saguaro.models.weight_cache import WeightCache
from saguaro.ops.backend import Backend, HeadNorm, Matrix, Vector
from saguaro.ops.cpu import CpuBackend
from saguaro.ops.quantize import BLOCK, Blocks, quantize

# For the layers, and for the embedding and the head, whose errors reach the logits undamped.
_BITS = {"int8": (8, 8), "int4": (4, 8)}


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
        def each(name: str) -> float:
            bits = self.bits(is_table=name in (names.EMBEDDING, names.HEAD))
            return bits / 8 + 2 / BLOCK if bits else self.weight_dtype(checkpoint.declared_dtype).itemsize

        return int(sum(math.prod(shape) * each(name) for name, shape in checkpoint.architecture.tensors().items()))

    def kv_bytes_per_token(self, checkpoint: Checkpoint, shard: Shard = WHOLE) -> int:
        shape = checkpoint.architecture
        size = self.kv_dtype(checkpoint.declared_dtype).itemsize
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
            self._cache = WeightCache(backend, f"{checkpoint.folder.resolve()} {shard}", checkpoint.fingerprint)

    def vector(self, name: str) -> Vector:
        self._count([name])
        return self._backend.vector(self._checkpoint.tensor(name))

    def matrix(self, weights: list[str], biases: list[str], is_table: bool = False) -> Matrix:
        """Several projections of one input become one matrix."""
        self._count(weights + biases)
        bias = self._stacked(biases) if biases else None
        bits = self._precision.bits(is_table)
        if bits is None:
            weight = self._stacked(weights)
            return self._backend.matrix(weight.to(self._precision.weight_dtype(weight.dtype)), bias)

        def quantized() -> Blocks:
            return quantize(self._stacked(weights), bits)

        if self._cache is None:
            return self._backend.matrix(quantized(), bias)
        return self._cache.matrix(f"{weights[0]}.int{bits}", quantized, bias)

    def _stacked(self, tensors: list[str]) -> torch.Tensor:
        shape = self._checkpoint.architecture
        parts = [self._checkpoint.tensor(name, self._shard.part(name, shape)) for name in tensors]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _count(self, tensors: list[str]) -> None:
        self._advance(sum(math.prod(self._shapes.get(name, [0])) for name in tensors))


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
        def projection(*parts: str) -> Matrix:
            biases = [f"{prefix}{part}.bias" for part in parts if shard.has_bias(part, shape)]
            return read.matrix([f"{prefix}{part}.weight" for part in parts], biases)

        head_norm = None
        if shape.head_norm:
            query, key = (read.vector(f"{prefix}self_attn.{part}_norm.weight") for part in "qk")
            head_norm = HeadNorm(query, key, shape.eps)
        return Layer(
            attention_norm=read.vector(f"{prefix}input_layernorm.weight"),
            qkv=projection(*names.QKV),
            head_norm=head_norm,
            attention_out=projection(names.ATTENTION_OUT),
            mlp_norm=read.vector(f"{prefix}post_attention_layernorm.weight"),
            gate_up=projection(*names.GATE_UP),
            down=projection(names.DOWN),
        )

    # The largest tensors go first, while their temporary copies have room.
    embedding = read.matrix([names.EMBEDDING], [], is_table=True)
    head = read.matrix([names.HEAD], [], is_table=True) if checkpoint.has_own_head() else embedding
    return Decoder(
        architecture=shape,
        shard=shard,
        kv_dtype=precision.kv_dtype(checkpoint.dtype),
        embedding=embedding,
        frequencies=backend.vector(torch.tensor(shape.rope.frequencies)),
        layers=tuple(layer(f"model.layers.{index}.") for index in range(shape.layers)),
        final_norm=read.vector(names.FINAL_NORM),
        head=head,
    )
