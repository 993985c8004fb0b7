"""Where this process stands among the ranks of a tensor-parallel target."""

import os
from dataclasses import dataclass

from saguaro.config import Settings
from saguaro.errors import OptionError


@dataclass(frozen=True)
class Seat:
    rank: int
    size: int
    local_rank: int
    local_size: int  # ranks on this host
    by_torchrun: bool = False

    @staticmethod
    def of(settings: Settings) -> "Seat":
        size, names = settings.tensor_parallel_size, ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        if size == 1 or not all(name in os.environ for name in names):
            return Seat(0, size, 0, size)
        rank, launched, local_rank, local_size = (int(os.environ[name]) for name in names)
        if launched != size:
            raise OptionError(f"torchrun started {launched} ranks, but tensor_parallel_size is {size}")
        return Seat(rank, size, local_rank, local_size, by_torchrun=True)
