"""Random weights in the shape of a config.json, for timing a model that is not at hand."""

import math
from collections.abc import Callable
from functools import cached_property

import torch

from saguaro.models.checkpoint import Checkpoint
from saguaro.models.shard import Part

# Drawing billions of numbers takes minutes, so this many are repeated. It is prime, so that rows differ.
_DRAWN = 1_000_003


class DummyCheckpoint(Checkpoint):
    def __init__(self, real: Checkpoint) -> None:
        self.name, self.location, self.architecture = real.name, real.location, real.architecture
        self.generation_config, self.eos_ids = real.generation_config, real.eos_ids
        self.tokenizer_source, self._dtype = real.tokenizer_source, real.dtype

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype

    @property
    def fingerprint(self) -> str:
        return repr(self.architecture)

    def fetch(self, before_download: Callable[[], object]) -> None:
        pass

    def tensor(self, name: str, part: Part = ()) -> torch.Tensor:
        shape = self.architecture.tensors()[name]
        if name.endswith("norm.weight"):
            return torch.ones(shape)
        return self._numbers[: math.prod(shape)].view(shape)[part]

    @cached_property
    def _numbers(self) -> torch.Tensor:
        most = max(map(math.prod, self.architecture.tensors().values()))
        drawn = torch.randn(_DRAWN, generator=torch.Generator().manual_seed(0)) * 0.02
        return drawn.to(self.dtype).repeat(-(-most // _DRAWN))
