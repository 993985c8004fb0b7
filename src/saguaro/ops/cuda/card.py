"""The card and the compiler that the kernels run on."""

from typing import NamedTuple

import torch
import triton

# What a program may use on the smallest cards since Ampere.
_LEAST_SHARED_BYTES = 99 << 10


class Card(NamedTuple):
    name: str
    architecture: str
    multiprocessors: int
    shared_bytes: int  # that one program may use
    triton_version: str

    @staticmethod
    def of(device: torch.device) -> "Card":
        if device.type != "cuda":
            return Card("Triton interpreter", "no GPU", 0, _LEAST_SHARED_BYTES, triton.__version__)
        own = torch.cuda.get_device_properties(device)
        architecture = f"sm_{own.major}{own.minor}"
        shared_bytes = triton.runtime.driver.active.utils.get_device_properties(device.index or 0)["max_shared_mem"]
        return Card(own.name, architecture, own.multi_processor_count, shared_bytes, triton.__version__)

    def __str__(self) -> str:
        return f"{self.name} ({self.architecture}, {self.multiprocessors} SMs), Triton {self.triton_version}"
