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
    @property
    def dtype(self) -> torch.dtype:
        return self.declared_dtype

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

    def has_own_head(self) -> bool:
        return not self.architecture.tied

    @cached_property
    def _numbers(self) -> torch.Tensor:
        most = max(map(math.prod, self.architecture.tensors().values()))
        drawn = torch.randn(_DRAWN, generator=torch.Generator().manual_seed(0)) * 0.02
        return drawn.to(self.dtype).repeat(-(-most // _DRAWN))
