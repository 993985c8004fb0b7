"""Streams a checkpoint's tensors into a back end, at the precision asked for."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from saguaro.models import architecture as names
from saguaro.models.checkpoint import Checkpoint
from saguaro.models.decoder import Decoder, Layer
from saguaro.ops.backend import Backend, HeadNorm, Matrix, Vector
from saguaro.ops.quantize import BLOCK, quantize

_BITS = {"int8": 8}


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

    def weight_bytes(self, checkpoint: Checkpoint) -> int:
        if self.quantization == "none":
            each = float(self.weight_dtype(checkpoint.declared_dtype).itemsize)
        else:
            each = _BITS[self.quantization] / 8 + 2 / BLOCK
        return int(checkpoint.architecture.parameters * each)

    def kv_bytes_per_token(self, checkpoint: Checkpoint) -> int:
        shape = checkpoint.architecture
        size = self.kv_dtype(checkpoint.declared_dtype).itemsize
        return 2 * shape.layers * shape.kv_heads * shape.head_dim * size


def load_decoder(
    checkpoint: Checkpoint,
    backend: Backend,
    precision: Precision,
    advance: Callable[[int], None] = lambda parameters: None,
) -> Decoder:
    shape = checkpoint.architecture

    def vector(name: str) -> Vector:
        return backend.vector(stacked([name]))

    def stacked(tensors: list[str]) -> torch.Tensor:
        parts = [checkpoint.tensor(name) for name in tensors]
        advance(sum(part.numel() for part in parts))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def matrix(tensors: list[str], bias: torch.Tensor | None = None) -> Matrix:
        weight = stacked(tensors)
        if precision.quantization == "none":
            return backend.matrix(weight.to(precision.weight_dtype(weight.dtype)), bias)
        return backend.matrix(quantize(weight, _BITS[precision.quantization]), bias)

    def layer(prefix: str) -> Layer:
        def projection(*parts: str) -> Matrix:
            bias = stacked([f"{prefix}{part}.bias" for part in parts]) if parts[0] in shape.biased else None
            return matrix([f"{prefix}{part}.weight" for part in parts], bias)

        head_norm = None
        if shape.head_norm:
            query, key = (vector(f"{prefix}self_attn.{part}_norm.weight") for part in "qk")
            head_norm = HeadNorm(query, key, shape.eps)
        return Layer(
            attention_norm=vector(f"{prefix}input_layernorm.weight"),
            qkv=projection(*names.QKV),
            head_norm=head_norm,
            attention_out=projection(names.ATTENTION_OUT),
            mlp_norm=vector(f"{prefix}post_attention_layernorm.weight"),
            gate_up=projection(*names.GATE_UP),
            down=projection(names.DOWN),
        )

    # The largest tensors go first, while their temporary copies have room.
    embedding = matrix([names.EMBEDDING])
    head = matrix([names.HEAD]) if checkpoint.has_own_head() else embedding
    return Decoder(
        architecture=shape,
        kv_dtype=precision.kv_dtype(checkpoint.dtype),
        embedding=embedding,
        frequencies=backend.vector(torch.tensor(shape.rope.frequencies)),
        layers=tuple(layer(f"model.layers.{index}.") for index in range(shape.layers)),
        final_norm=vector(names.FINAL_NORM),
        head=head,
    )
