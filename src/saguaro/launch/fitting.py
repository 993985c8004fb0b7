"""Which devices can hold the target and its draft, and how large a KV cache each choice leaves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from saguaro.config import Settings
from saguaro.errors import CapacityError
from saguaro.launch import drafting
from saguaro.launch.capacity import Capacity, Footprint, fit
from saguaro.launch.resolve import Resolved
from saguaro.machine.device import device_of
from saguaro.machine.hardware import Hardware
from saguaro.machine.placement import Devices, usable_devices
from saguaro.models.aux_states import HALF_BYTES


@dataclass(frozen=True)
class Machine:
    """All that planning asks of a machine, so that a test can describe one."""

    hardware: Hardware
    placements: Sequence[Devices]  # those that the settings allow, the preferred ones first
    free_bytes: Callable[[str], int]  # on a device
    local_ranks: int = 1  # of a tensor-parallel target

    @staticmethod
    def detect(settings: Settings, local_ranks: int = 1) -> "Machine":
        def free_bytes(device: str) -> int:
            return device_of(device).free_bytes(settings.gpu_memory_utilization)

        return Machine(Hardware.detect(), usable_devices(settings, local_ranks), free_bytes, local_ranks)


@dataclass(frozen=True)
class Fit:
    capacity: Capacity
    warnings: tuple[str, ...] = ()  # what had to be given up


def fits_of(resolved: Resolved, machine: Machine) -> dict[Devices, Fit]:
    """The placements that fit, or CapacityError. All have the target on the first device that holds it."""
    allowed = machine.placements
    if resolved.aux_layers.reads_cache:
        allowed = list(dict.fromkeys(Devices(on.target, on.target) for on in allowed))
    fits: dict[Devices, Fit] = {}
    errors = []
    for on in allowed:
        # Once the target has a device, only a draft model has anything left to choose.
        if fits and (resolved.draft is None or on.target != next(iter(fits)).target):
            continue
        try:
            fits[on] = _fit(resolved, machine, on)
        except CapacityError as error:
            errors.append(error)
    if not fits:
        raise errors[0]
    if next(iter(fits)).target == allowed[0].target:
        return fits
    moved = f"{errors[0]}. It runs on the CPU instead."
    return {on: Fit(found.capacity, (*found.warnings, moved)) for on, found in fits.items()}


def _fit(resolved: Resolved, machine: Machine, on: Devices) -> Fit:
    target = resolved.target_on(on.target)
    whole = target.footprint(machine.local_ranks)
    try:
        return Fit(_capacity(resolved, machine, whole, on.draft))
    except CapacityError:
        pageable_share = target.pageable_share()
        if not pageable_share:
            raise
    paged = replace(whole, weight_bytes=int(whole.weight_bytes * (1 - pageable_share)))
    warning = f"{whole.name} does not fit the memory, so its experts are read from disk as needed."
    return Fit(_capacity(resolved, machine, paged, on.draft), (warning,))


def _capacity(resolved: Resolved, machine: Machine, target: Footprint, draft_device: str) -> Capacity:
    architecture = resolved.target.architecture
    needs = [target]
    if resolved.aux_layers:
        kind = device_of(target.device).backend_kind(resolved.settings.backend)
        device = target.device if kind.states_on_device else "cpu"
        row_bytes = resolved.aux_layers.width(architecture.hidden) * HALF_BYTES
        needs.append(Footprint(target.name, device, weight_bytes=0, kv_bytes_per_token=row_bytes))
    if draft := resolved.draft_on(draft_device):
        needs.append(draft.footprint(branch_tokens=drafting.branch_tokens(resolved.settings)))
    free = {need.device: machine.free_bytes(need.device) for need in needs}
    return fit(resolved.settings, architecture.max_positions, needs, free)
