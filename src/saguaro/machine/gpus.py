"""Which of the GPUs that torch lists can really be used."""

import logging

from saguaro.config import Settings
from saguaro.errors import OptionError
from saguaro.machine import placement
from saguaro.machine.device import device_of
from saguaro.machine.hardware import gpu_count
from saguaro.machine.placement import Devices

logger = logging.getLogger(__name__)


def usable_devices(settings: Settings, local_ranks: int = 1) -> list[Devices]:
    """As `placement.devices`, less those with a GPU that fails. If the settings name that GPU, it is an error."""
    allowed = placement.devices(settings, gpu_count(), local_ranks)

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
