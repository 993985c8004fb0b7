"""Which devices can hold the target and its draft, and how large a KV cache each choice leaves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from saguaro.config import Settings
from saguaro.errors import CapacityError
from saguaro.launch import drafting
from saguaro.launch.capacity import Capacity, Footprint, fit
from saguaro.launch.resolve import Resolved
from saguaro.machine.device import Cpu, device_of
from saguaro.machine.hardware import Hardware
from saguaro.machine.placement import Devices, usable_devices
from saguaro.models.aux_states import HALF_BYTES
from saguaro.models.split import UNSPLIT, Split


@dataclass(frozen=True)
class Machine:
    """All that planning asks of a machine, so that a test can describe one."""

    hardware: Hardware
    placements: Sequence[Devices]  # those that the settings allow, the preferred ones first
    free_bytes: Callable[[str], int]  # on a device
    local_ranks: int = 1  # of a tensor-parallel target
    card_name: Callable[[str], str] = str  # of a device

    @staticmethod
    def detect(settings: Settings, local_ranks: int = 1) -> "Machine":
        def free_bytes(device: str) -> int:
            return device_of(device).free_bytes(settings.gpu_memory_utilization)

        def card_name(device: str) -> str:
            return device_of(device).description()

        return Machine(Hardware.detect(), usable_devices(settings, local_ranks), free_bytes, local_ranks, card_name)


@dataclass(frozen=True)
class Fit:
    capacity: Capacity
    warnings: tuple[str, ...] = ()  # what had to be given up
    split: Split = UNSPLIT


def fits_of(resolved: Resolved, machine: Machine) -> dict[Devices, Fit]:
    """The placements that hold the target whole, or CapacityError. All have it on the first device that holds it."""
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
            fits[on] = fit_on(resolved, machine, on)
        except CapacityError as error:
            errors.append(error)
    if not fits:
        raise errors[0]
    if next(iter(fits)).target == allowed[0].target:
        return fits
    moved = f"{errors[0]}. It runs on the CPU instead."
    return {on: Fit(found.capacity, (*found.warnings, moved)) for on, found in fits.items()}


def fit_on(resolved: Resolved, machine: Machine, on: Devices, split: Split = UNSPLIT) -> Fit:
    resolved = resolved.for_split(split)
    target = resolved.target_on(on.target, split)
    first, *others = needs_of(resolved, machine, on, split)
    try:
        return Fit(capacity_for(resolved, machine, [first, *others]), (), split)
    except CapacityError:
        pageable_share = target.pageable_share()
        if not pageable_share:
            raise
    paged = replace(first, weight_bytes=int(first.weight_bytes * (1 - pageable_share)))
    warning = f"{first.name} does not fit the memory, so its experts are read from disk as needed."
    return Fit(capacity_for(resolved, machine, [paged, *others]), (warning,), split)


def needs_of(resolved: Resolved, machine: Machine, on: Devices, split: Split) -> list[Footprint]:
    """The target's come first."""
    resolved = resolved.for_split(split)
    target = resolved.target_on(on.target, split)
    needs = target.footprints(machine.local_ranks)
    if resolved.aux_layers:
        device = on.target if target.kind.states_on_device else "cpu"
        row_bytes = resolved.aux_layers.width(resolved.target.architecture.hidden) * HALF_BYTES
        needs.append(Footprint(resolved.target.name, device, weight_bytes=0, kv_bytes_per_token=row_bytes))
    if draft := resolved.draft_on(on.draft):
        needs.append(draft.footprint(branch_tokens=drafting.branch_tokens(resolved.settings)))
    return [replace(need, pass_rows=Cpu.max_rows) for need in needs] if split else needs


def capacity_for(resolved: Resolved, machine: Machine, needs: list[Footprint]) -> Capacity:
    free = {need.device: machine.free_bytes(need.device) for need in needs}
    return fit(resolved.settings, resolved.target.architecture.max_positions, needs, free)
