"""Which device and cores each model gets."""

import os
from dataclasses import dataclass

import msgspec

from saguaro.config import Settings
from saguaro.errors import OptionError
from saguaro.machine.hardware import Hardware, cpu_name
from saguaro.ops.backend import Backend


class Place(msgspec.Struct, frozen=True):
    device: str
    threads: int
    cpus: tuple[int, ...] = ()  # those it is pinned to; none leaves it to the system

    def __str__(self) -> str:
        return f"{self.threads} core{'s' * (self.threads > 1)}" if self.device == "cpu" else self.device


@dataclass(frozen=True)
class Layout:
    mode: str
    target: Place
    draft: Place

    def __str__(self) -> str:
        return f"{self.target} + {self.draft} for the draft" if self.mode == "ssd" else str(self.target)


def device_name(device: str) -> str:
    import torch

    if device.startswith("cuda"):
        return torch.cuda.get_device_name(device)
    return f"{device} {cpu_name()} {os.environ.get('SAGUARO_CPU_ISA', '')}"


def devices(settings: Settings) -> tuple[str, str]:
    """The target's device and the draft's, checked."""
    import torch

    target = settings.device or "cpu"
    chosen = (target, settings.draft_device or target)
    for device in map(torch.device, chosen):
        if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
            raise OptionError(f"there is no device {device}: torch sees {torch.cuda.device_count()} CUDA GPUs")
        if device.type == "mps" and not torch.backends.mps.is_available():
            raise OptionError("there is no device mps on this machine")
    return chosen


def taking_turns(settings: Settings, hardware: Hardware, on: tuple[str, str]) -> Layout:
    """For ar and sd: whichever model is running has all the cores."""
    threads = settings.threads or hardware.usable
    cpus = _pins(hardware, 0, len(hardware.cores), threads)
    return Layout("sd", Place(on[0], threads, cpus), Place(on[1], threads, cpus))


def side_by_side(settings: Settings, hardware: Hardware, on: tuple[str, str]) -> Layout:
    """For ssd: the draft takes the last cores, which are the slow ones of a hybrid processor."""
    usable, count = hardware.usable, len(hardware.cores)
    if on[1] != "cpu":
        draft = 1
    elif settings.threads or on[0] != "cpu":
        draft = max(1, usable - (settings.threads or 1))
    else:
        draft = max(1, usable // 4)
    draft = settings.draft_threads or draft
    target = settings.threads or max(1, usable - draft)
    if target + draft > count:
        return Layout("ssd", Place(on[0], target), Place(on[1], draft))
    # Cores that neither needs are shared out, so that two engines do not crowd the same few.
    border = count - count * draft // (target + draft)
    return Layout(
        "ssd",
        Place(on[0], target, _pins(hardware, 0, border, target)),
        Place(on[1], draft, _pins(hardware, border, count, draft)),
    )


def _pins(hardware: Hardware, start: int, end: int, threads: int) -> tuple[int, ...]:
    cores = hardware.cores[start:end]
    if not hardware.can_pin or threads > len(cores):
        return ()
    fast = [core for core in cores if not core.efficient]
    return tuple(core.cpus[0] for core in (fast if len(fast) >= threads else cores))


def make_backend(place: Place, kind: str) -> Backend:
    if kind == "torch" or place.device != "cpu":
        from saguaro.ops.reference import TorchBackend

        return TorchBackend(place.device)
    from saguaro.ops.cpu import CpuBackend

    return CpuBackend(place.threads, place.cpus)
