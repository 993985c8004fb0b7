"""The number types that a model runs in, and the memory that it then takes."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from saguaro.models.blocks.weights import Kind
from saguaro.models.checkpoint import Checkpoint
from saguaro.models.shard import WHOLE, Shard
from saguaro.ops.rules import BLOCK, KvShape, StateShape

# The errors of the embedding and the head reach the logits undamped.
_BITS: dict[str, dict[Kind, int]] = {"int8": {"matrix": 8, "table": 8}, "int4": {"matrix": 4, "table": 8}}


class CacheBytes(NamedTuple):
    token: int  # in the layers that keep every position
    recent_token: int = 0  # in windows and logs
    state: int = 0


@dataclass(frozen=True)
class Precision:
    dtype: str = "auto"
    quantization: str = "none"

    def weight_dtype(self, stored: torch.dtype) -> torch.dtype:
        return stored if self.dtype == "auto" else getattr(torch, self.dtype)

    def kv_dtype(self, stored: torch.dtype) -> str:
        """float16 has three more bits than bfloat16 where keys and values lie."""
        exact = self.quantization == "none" and self.weight_dtype(stored) == torch.float32
        return "float32" if exact else "float16"

    def bits(self, kind: Kind) -> int | None:
        return _BITS.get(self.quantization, {}).get(kind)

    def weight_bytes(self, checkpoint: Checkpoint) -> int:
        given, plain = checkpoint.quantized_bits(), 8 * self.weight_dtype(checkpoint.dtype).itemsize
        total = 0.0
        for name, needed in checkpoint.architecture.tensors.items():
            bits = self.bits(needed.kind)
            total += needed.size * (given.get(name) or (bits + 16 / BLOCK if bits else plain))
        return int(total / 8)

    def cache_bytes(self, checkpoint: Checkpoint, shard: Shard = WHOLE) -> CacheBytes:
        size = getattr(torch, self.kv_dtype(checkpoint.dtype)).itemsize
        caches = checkpoint.architecture.caches(shard).values()
        kv, states = (
            [one for one in caches if isinstance(one, KvShape)],
            [one for one in caches if isinstance(one, StateShape)],
        )
        return CacheBytes(
            token=size * sum(one.numbers for one in kv if not one.is_windowed),
            recent_token=size * sum(one.numbers for one in kv if one.is_windowed)
            + sum(one.log_bytes for one in states),
            state=sum(one.state_bytes for one in states),
        )
