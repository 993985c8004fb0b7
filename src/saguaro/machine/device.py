"""All that differs between kinds of device. Only the methods that ask the hardware import torch."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from saguaro.errors import OptionError
from saguaro.machine.hardware import available_memory_bytes, cpu_name
from saguaro.ops import _native
from saguaro.ops.kinds import NATIVE, TORCH, TRITON, BackendKind


@dataclass(frozen=True)
class Device(ABC):
    name: str  # as torch has it

    # An accelerator needs no cores, and a cache takes its memory at once. On a CPU it takes only what is written.
    is_accelerator: ClassVar[bool]
    # Rows in a pass. The products gain nothing from more, and sequences that decode would wait longer.
    max_rows: ClassVar[int]
    # However few sequences may run, the pool has this many full contexts, memory permitting, for finished ones to
    # stay in. An accelerator holds just a conversation and a side request.
    min_contexts: ClassVar[int]
    kv_share: ClassVar[float]  # of the memory left after the weights, that the KV caches may take
    default_backend: ClassVar[BackendKind]
    draft_quantization: ClassVar[str] = "none"
    has_streams: ClassVar[bool] = False  # on which two threads' work runs at the same time
    has_own_memory: ClassVar[bool] = False  # so that the CPU can take what it has no room for

    @abstractmethod
    def free_bytes(self, utilization: float) -> int:
        """For weights and caches. `utilization` is the share of a GPU's memory that may be in use."""

    def backend_kind(self, setting: str) -> BackendKind:
        return {"auto": self.default_backend, "triton": TRITON, "torch": TORCH}[setting]

    def multiplies_bfloat16(self) -> bool:
        """Whether that is faster here than float32."""
        return True

    def for_ranks(self, ranks: int) -> list[str]:
        """The device of each tensor-parallel rank on a host, where this is the first one's."""
        return [self.name] * ranks

    def description(self) -> str:
        """What stored timings are valid for."""
        return f"{self.name} {cpu_name()} {os.environ.get('SAGUARO_CPU_ISA', '')}"

    def check_present(self, gpus: int) -> None:
        """Raises OptionError if a machine with this many CUDA GPUs lacks the device."""
        return

    def problem(self, backend: str) -> str | None:
        """Why a device that is present cannot be used."""
        return None


class Cpu(Device):
    is_accelerator = False
    max_rows = 256
    min_contexts = 32
    kv_share = 0.5
    default_backend = NATIVE
    draft_quantization = "int5"

    def free_bytes(self, utilization: float) -> int:
        return available_memory_bytes()

    def multiplies_bfloat16(self) -> bool:
        return (os.environ.get("SAGUARO_CPU_ISA") or _native.instruction_sets()[0]) == "avx512bf16"


class Cuda(Device):
    is_accelerator = True
    max_rows = 2048
    min_contexts = 2
    kv_share = 1.0
    default_backend = TRITON
    has_streams = True
    has_own_memory = True
    draft_quantization = "int8"

    # Kept free for activations, logits and graphs.
    WORKSPACE_BYTES = 2 << 30
    # The Triton kernels need bfloat16 products, which came with Ampere.
    MIN_CAPABILITY = (8, 0)

    @property
    def index(self) -> int:
        return int(self.name.partition(":")[2])

    def free_bytes(self, utilization: float) -> int:
        import torch

        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(self.name)
        return self.usable_bytes(free, total, utilization)

    @classmethod
    def usable_bytes(cls, free: float, total: float, utilization: float) -> int:
        return max(0, int(free - (1 - utilization) * total) - cls.WORKSPACE_BYTES)

    def for_ranks(self, ranks: int) -> list[str]:
        return [f"cuda:{self.index + rank}" for rank in range(ranks)]

    def description(self) -> str:
        import torch

        return torch.cuda.get_device_name(self.name)

    def check_present(self, gpus: int) -> None:
        if self.index >= gpus:
            raise OptionError(f"there is no device {self.name}: torch sees {gpus} CUDA GPUs")

    def problem(self, backend: str) -> str | None:
        """torch also lists a card that it has no kernels for, one that is full, and one whose driver is too old."""
        import torch

        try:
            capability = torch.cuda.get_device_capability(self.name)
            torch.ones(1, device=self.name).add(1).item()
        except (RuntimeError, AssertionError) as error:  # a build of torch without CUDA raises the second
            return str(error).strip().partition("\n")[0].rstrip(".")
        if capability < self.MIN_CAPABILITY and backend != "torch":
            major, minor = capability
            return f"its compute capability is {major}.{minor}, and the kernels need 8.0 (backend 'torch' does not)"
        return None


class Mps(Device):
    """Apple's GPU. Its memory is the host's, so the caches leave half of it to activations and other programs."""

    is_accelerator = True
    max_rows = 2048
    min_contexts = 2
    kv_share = 0.5
    default_backend = TORCH

    def free_bytes(self, utilization: float) -> int:
        import torch

        allowed = utilization * torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
        return max(0, min(int(allowed), available_memory_bytes()))

    def check_present(self, gpus: int) -> None:
        import torch

        if not torch.backends.mps.is_available():
            raise OptionError("there is no device mps on this machine")


_KINDS: dict[str, type[Device]] = {"cpu": Cpu, "cuda": Cuda, "mps": Mps}


def device_of(name: str) -> Device:
    return _KINDS[name.partition(":")[0]](name)
