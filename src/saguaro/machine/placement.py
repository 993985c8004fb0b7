"""Which device and cores each model gets."""

import logging
import os
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from saguaro.config import Settings
from saguaro.errors import OptionError
from saguaro.extras import require
from saguaro.machine.device import device_of
from saguaro.machine.hardware import Hardware, gpu_count
from saguaro.models.split import UNSPLIT, Split
from saguaro.ops.backend import Backend
from saguaro.ops.kinds import TORCH, TRITON

# A draft's products are small, and more threads would only wait for each other.
_MAX_DRAFT_THREADS = 16

logger = logging.getLogger(__name__)


class Placement(msgspec.Struct, frozen=True):
    device: str  # or a remote speculator's address
    threads: int
    cpus: tuple[int, ...] = ()  # those it is pinned to; none leaves it to the system
    with_spare: tuple[int, tuple[int, ...]] | None = None  # its threads and cpus while it may use a draft's too
    split: Split = UNSPLIT  # what the threads run, of a model that is otherwise on the device

    def __str__(self) -> str:
        cores = "1 core" if self.threads == 1 else f"{self.threads} cores"
        if self.split:
            return f"{self.device}, with {self.split} on {cores}"
        return cores if self.device == "cpu" else self.device

    def of_rank(self, rank: int, ranks: int) -> "Placement":
        """The ranks of a host take consecutive GPUs, or equal shares of the cores."""
        device = device_of(self.device)
        if device.is_accelerator:
            return Placement(device.for_ranks(ranks)[rank], 1)
        share = len(self.cpus) // ranks
        return Placement(self.device, max(1, self.threads // ranks), self.cpus[rank * share : (rank + 1) * share])


class Devices(NamedTuple):
    target: str
    draft: str


ON_CPU = Devices("cpu", "cpu")


@dataclass(frozen=True)
class Layout:
    mode: str  # ar, sd or ssd
    target: Placement
    draft: Placement
    ranks: int = 1

    def __str__(self) -> str:
        text = str(self.target)
        if self.ranks > 1:
            if device_of(self.target.device).is_accelerator:
                text += " and the next GPUs"
            text += f" ({self.ranks} ranks)"
        if self.is_side_by_side:
            text += f" + {self.draft} for the draft"
        return text

    @property
    def devices(self) -> Devices:
        return Devices(self.target.device, self.draft.device)

    @property
    def is_side_by_side(self) -> bool:
        """Whether the two models run at the same time."""
        return self.mode == "ssd"

    def target_with_spare_cores(self) -> Placement:
        """The target's placement, with the cores that it may borrow from a draft beside it."""
        target, draft = self.target, self.draft
        if not self.is_side_by_side or self.ranks > 1 or self.devices != ON_CPU or target.split or not draft.cpus:
            return target
        return msgspec.structs.replace(target, with_spare=(target.threads + draft.threads, target.cpus + draft.cpus))

    @property
    def shares_streams(self) -> bool:
        """Whether both models are on one device, where each can have a stream of its own."""
        return self.target.device == self.draft.device and device_of(self.target.device).has_streams


def devices(settings: Settings, gpus: int, local_ranks: int = 1) -> list[Devices]:
    """Every placement that the settings allow among this many GPUs. For each target, the plainest comes first."""
    all_gpus = [f"cuda:{index}" for index in range(gpus)]
    first_choice = all_gpus[:1] if gpus >= local_ranks else []
    found: list[Devices] = []
    for target in [settings.device] if settings.device else [*first_choice, "cpu"]:
        taken = device_of(target).for_ranks(local_ranks)
        spare = [gpu for gpu in all_gpus if gpu not in taken]
        drafts = [settings.draft_device] if settings.draft_device else dict.fromkeys([target, *spare[:1], "cpu"])
        for name in (*taken, *drafts):
            device_of(name).check_present(gpus)
        found += [Devices(target, draft) for draft in drafts]
    return found


def taking_turns(settings: Settings, hardware: Hardware, on: Devices, split: Split = UNSPLIT) -> Layout:
    """For ar and sd: whichever model is running has all the cores."""
    threads = settings.threads or hardware.usable
    cpus = _pins(hardware, 0, len(hardware.cores), threads)
    return Layout(
        "sd",
        Placement(on.target, threads, cpus, split=split),
        Placement(on.draft, threads, cpus),
        settings.tensor_parallel_size,
    )


def side_by_side(settings: Settings, hardware: Hardware, on: Devices, split: Split = UNSPLIT) -> Layout:
    """For ssd: the draft takes the last cores, which are the slow ones of a hybrid processor."""
    usable = hardware.usable
    count = len(hardware.cores)
    ranks = settings.tensor_parallel_size
    if device_of(on.draft).is_accelerator:
        draft = 1
    elif settings.threads or (device_of(on.target).is_accelerator and not split):
        draft = max(1, min(usable - (settings.threads or ranks), _MAX_DRAFT_THREADS))
    else:
        draft = max(1, usable // 4)
    draft = settings.draft_threads or draft
    target = settings.threads or max(1, usable - draft)
    if target + draft > count:
        return Layout("ssd", Placement(on.target, target, split=split), Placement(on.draft, draft), ranks)
    # Cores that neither needs are shared out, so that two engines do not crowd the same few.
    border = count - count * draft // (target + draft)
    return Layout(
        "ssd",
        Placement(on.target, target, _pins(hardware, 0, border, target), split=split),
        Placement(on.draft, draft, _pins(hardware, border, count, draft)),
        ranks,
    )


def _pins(hardware: Hardware, start: int, end: int, threads: int) -> tuple[int, ...]:
    cores = hardware.cores[start:end]
    if not hardware.can_pin or threads > len(cores):
        return ()
    fast = [core for core in cores if not core.efficient]
    return tuple(core.cpus[0] for core in (fast if len(fast) >= threads else cores))


def make_backend(placement: Placement, setting: str) -> Backend:
    device = device_of(placement.device)
    kind = device.backend_kind(setting)
    if kind is TRITON:
        require("cuda", "running on a GPU")
        if device.default_backend is not TRITON and os.environ.get("TRITON_INTERPRET") != "1":
            raise OptionError("the triton back end needs a CUDA device, or TRITON_INTERPRET=1")
        from saguaro.ops.cuda.backend import CudaBackend

        return CudaBackend(placement.device)
    if kind is TORCH:
        from saguaro.ops.reference import TorchBackend

        return TorchBackend(placement.device)
    from saguaro.ops.cpu import CpuBackend

    return CpuBackend(placement.threads, placement.cpus, with_spare=placement.with_spare)


def usable_devices(settings: Settings, local_ranks: int = 1) -> list[Devices]:
    """As `devices`, less those with a GPU that fails. If the settings name that GPU, it is an error."""
    allowed = devices(settings, gpu_count(), local_ranks)

    def used_by(on: Devices) -> list[str]:
        return [*device_of(on.target).for_ranks(local_ranks), on.draft]

    names = sorted({name for on in allowed for name in used_by(on)})
    problems = {name: problem for name in names if (problem := device_of(name).problem(settings.backend))}
    usable = [on for on in allowed if problems.keys().isdisjoint(used_by(on))]
    said = "; ".join(f"{gpu} cannot be used: {problem}" for gpu, problem in problems.items())
    if not usable:
        raise OptionError(f"{said}; leave device and draft_device out to run without it")
    if problems:
        has_gpu = device_of(usable[0].target).is_accelerator
        instead = "It is left out" if has_gpu else "The target runs on the CPU instead"
        logger.warning("%s. %s.", said, instead)
    return usable
