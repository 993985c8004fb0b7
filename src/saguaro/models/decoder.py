"""A model with its weights loaded."""

from dataclasses import dataclass

from saguaro.models.architecture import Architecture, Steps
from saguaro.models.shard import Shard


@dataclass(frozen=True)
class Decoder:
    """Weights only. The caches are an argument, so several engines can share one decoder."""

    architecture: Architecture
    shard: Shard
    kv_dtype: str
    steps: Steps
