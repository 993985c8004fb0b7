"""Where this process stands among the ranks of a tensor-parallel target."""

import os
from dataclasses import dataclass

from saguaro.config import Settings
from saguaro.errors import OptionError

_TORCHRUN_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


@dataclass(frozen=True)
class RankInfo:
    rank: int
    size: int
    local_rank: int
    local_size: int  # ranks on this host
    by_torchrun: bool = False

    @staticmethod
    def of(settings: Settings) -> "RankInfo":
        size = settings.tensor_parallel_size
        if size == 1 or not all(name in os.environ for name in _TORCHRUN_VARIABLES):
            return RankInfo(rank=0, size=size, local_rank=0, local_size=size)
        rank, launched, local_rank, local_size = (int(os.environ[name]) for name in _TORCHRUN_VARIABLES)
        if launched != size:
            raise OptionError(f"torchrun started {launched} ranks, but tensor_parallel_size is {size}")
        return RankInfo(rank, size, local_rank, local_size, by_torchrun=True)
