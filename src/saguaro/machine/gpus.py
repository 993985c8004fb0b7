"""Which of the GPUs that torch lists can really be used."""

import logging

from saguaro.config import Settings
from saguaro.errors import OptionError
from saguaro.machine import placement
from saguaro.machine.hardware import gpu_count
from saguaro.machine.placement import Devices, Placement

logger = logging.getLogger(__name__)

# The Triton kernels need bfloat16 products, which came with Ampere.
MIN_CAPABILITY = (8, 0)


def usable_devices(settings: Settings, local_ranks: int = 1) -> list[Devices]:
    """As `placement.devices`, less those with a GPU that fails. If the settings name that GPU, it is an error."""
    allowed = placement.devices(settings, gpu_count(), local_ranks)

    def used_by(on: Devices) -> list[str]:
        ranks = [Placement(on.target, 1).of_rank(rank, local_ranks) for rank in range(local_ranks)]
        return [*(placement.device for placement in ranks), on.draft]

    gpus = sorted({device for on in allowed for device in used_by(on) if placement.is_gpu(device)})
    problems = {gpu: problem for gpu in gpus if (problem := problem_of(gpu, settings.backend))}
    usable = [on for on in allowed if problems.keys().isdisjoint(used_by(on))]
    said = "; ".join(f"{gpu} cannot be used: {problem}" for gpu, problem in problems.items())
    if not usable:
        raise OptionError(f"{said}; leave device and draft_device out to run without it")
    if problems:
        instead = "It is left out" if placement.is_gpu(usable[0].target) else "The target runs on the CPU instead"
        logger.warning("%s. %s.", said, instead)
    return usable


def problem_of(gpu: str, backend: str) -> str | None:
    """torch also lists a card that it has no kernels for, one that is full, and one whose driver is too old."""
    import torch

    try:
        capability = torch.cuda.get_device_capability(gpu)
        torch.ones(1, device=gpu).add(1).item()
    except (RuntimeError, AssertionError) as error:  # a build of torch without CUDA raises the second
        return str(error).strip().partition("\n")[0].rstrip(".")
    if capability < MIN_CAPABILITY and backend != "torch":
        major, minor = capability
        return f"its compute capability is {major}.{minor}, and the kernels need 8.0 (backend 'torch' does not)"
    return None
