"""The number types that a model runs in, and the memory that it then takes."""

from dataclasses import dataclass
from typing import NamedTuple

from saguaro.checkpoints.checkpoint import Checkpoint
from saguaro.models.blocks.weights import Kind, Name
from saguaro.models.shard import WHOLE, Shard
from saguaro.ops.blocks import NUMBER_BYTES, Encoding
from saguaro.ops.kinds import NATIVE, TORCH, TRITON, BackendKind
from saguaro.ops.rules import KvShape, StateShape

# The bits of each kind of matrix. In int4 the embedding and the head keep 8, because their errors reach the logits
# undamped. Only a draft may be int5.
_BITS: dict[str, dict[Kind, int]] = {
    "int8": {"matrix": 8, "table": 8},
    "int5": {"matrix": 5, "table": 5},
    "int4": {"matrix": 4, "table": 8},
}


class CacheBytes(NamedTuple):
    token: int  # for each token, in the layers that keep every position
    recent_token: int = 0  # for each recent token, in the windowed layers and in the logs of the recurrent ones
    state: int = 0  # for each state of the recurrent layers


@dataclass(frozen=True)
class Precision:
    dtype: str = "auto"
    quantization: str = "none"
    kv_cache_dtype: str = "auto"

    @property
    def of_weights(self) -> str:
        """The settings that change the weights, in words, such as "float16 int8"."""
        return " ".join(word for word in (self.dtype, self.quantization) if word not in ("auto", "none")) or "as stored"

    def weight_dtype(self, stored: str) -> str:
        return stored if self.dtype == "auto" else self.dtype

    def kv_dtype(self, stored: str) -> str:
        """A bfloat16 model gets float16, which is three bits finer in the range of keys and values."""
        if self.kv_cache_dtype != "auto":
            return self.kv_cache_dtype
        exact = self.quantization == "none" and self.weight_dtype(stored) == "float32"
        return "float32" if exact else "float16"

    def bits(self, kind: Kind) -> int | None:
        return _BITS.get(self.quantization, {}).get(kind)

    def weight_bytes(self, checkpoint: Checkpoint, backend: BackendKind = NATIVE) -> int:
        return int(sum(self.tensor_bytes(checkpoint, backend).values()))

    def tensor_bytes(self, checkpoint: Checkpoint, backend: BackendKind = NATIVE) -> dict[Name, float]:
        given = checkpoint.quantized_encodings()
        plain_bytes = NUMBER_BYTES[self.weight_dtype(checkpoint.dtype)]

        def bytes_each(name: Name, kind: Kind) -> float:
            bits = self.bits(kind)
            encoding = given.get(name) or (Encoding(bits=bits) if bits else None)
            if encoding is None:
                return NUMBER_BYTES["float32"] if kind == "lookup" else plain_bytes
            if backend is TORCH:  # it has no kernels for codes
                return NUMBER_BYTES["float32"]
            return (encoding.widened if backend is TRITON else encoding).bits_per_weight / 8

        tensors = checkpoint.architecture.tensors
        return {name: needed.size * bytes_each(name, needed.kind) for name, needed in tensors.items()}

    def cache_bytes(self, checkpoint: Checkpoint, shard: Shard = WHOLE, layers: range | None = None) -> CacheBytes:
        dtype = self.kv_dtype(checkpoint.dtype)
        by_layer = checkpoint.architecture.caches(shard)
        caches = [shape for layer, shape in by_layer.items() if layers is None or layer in layers]
        kv = [one for one in caches if isinstance(one, KvShape)]
        states = [one for one in caches if isinstance(one, StateShape)]
        window_bytes = sum(one.slot_bytes(dtype) for one in kv if one.is_windowed)
        return CacheBytes(
            token=sum(one.slot_bytes(dtype) for one in kv if not one.is_windowed),
            recent_token=window_bytes + sum(one.log_bytes for one in states),
            state=sum(one.state_bytes for one in states),
        )
