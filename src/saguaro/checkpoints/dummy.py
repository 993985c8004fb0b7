"""Random weights in the shape of a config.json, for timing a model that is not at hand."""

import math
from functools import cached_property

import torch

from saguaro.checkpoints.checkpoint import Checkpoint
from saguaro.models.blocks.weights import Cut, Name

# Drawing billions of numbers takes minutes, so this many are repeated. It is prime, so that rows differ.
_DRAWN = 1_000_003
# Vectors are filled with ones, except for these. A delta net's state decays only if its rate is negative.
_VECTORS = {"ssm_a": -0.1}


class DummyCheckpoint(Checkpoint):
    is_worth_caching = False

    def __init__(self, real: Checkpoint) -> None:
        self.name = real.name
        self.location = real.location
        self.family = real.family
        self.architecture = real.architecture
        self.generation_config = real.generation_config
        self.eos_ids = real.eos_ids
        self.tokenizer_source = real.tokenizer_source
        self.dtype = real.dtype

    @property
    def fingerprint(self) -> str:
        return repr(self.architecture.tensors)

    def tensor(self, name: Name, rows: Cut | None = None, columns: Cut | None = None, expert: int = 0) -> torch.Tensor:
        whole = self.architecture.tensors[name].shape
        shape = [sum(map(len, cut)) if cut else size for size, cut in zip(whole, (rows, columns), strict=False)]
        if len(shape) == 1 and not name.is_bias:
            return torch.full(shape, _VECTORS.get(name.role, 1.0))
        return self._numbers[: math.prod(shape)].view(shape)

    @cached_property
    def _numbers(self) -> torch.Tensor:
        largest = max(math.prod(needed.shape) for needed in self.architecture.tensors.values())
        drawn = torch.randn(_DRAWN, generator=torch.Generator().manual_seed(0)) * 0.02
        return drawn.to(getattr(torch, self.dtype)).repeat(math.ceil(largest / _DRAWN))
