"""The ways to share one card between a target that is too large for it and a draft, each with its predicted speed.

The speeds come from data sheets and not from timing, so that the same machine always gets the same split.
"""

import bisect
from dataclasses import dataclass

from saguaro.config import Settings
from saguaro.errors import CapacityError
from saguaro.launch.fitting import Fit, Machine, capacity_for, fit_on, needs_of
from saguaro.launch.resolve import Resolved
from saguaro.launch.workloads import host_workload_of, workload_of
from saguaro.machine.device import device_of
from saguaro.machine.placement import Devices
from saguaro.models.architecture import Architecture
from saguaro.models.blocks.attention import Attention
from saguaro.models.split import UNSPLIT, Split
from saguaro.policy.cards import Card, Host, pass_times, split_pass_times
from saguaro.policy.forecast import Costs
from saguaro.theory.curves import Curve
from saguaro.tuning.choice import USUAL, predicted_speed

# Unless a length is asked for, a split leaves room on the card for a context of this many tokens.
SPLIT_CONTEXT = 8192
# A model stays whole on the card if that leaves room for this many.
WHOLE_CONTEXT = 4096
# The speeds are for a sequence of this length.
_USUAL_LENGTH = 512


@dataclass(frozen=True)
class Option:
    devices: Devices
    fit: Fit
    costs: Costs
    speeds: dict[str, float]  # by mode, in tokens/s

    @property
    def speed(self) -> float:
        return max(self.speeds.values())


def options_of(resolved: Resolved, machine: Machine, card: Card, host: Host) -> list[Option]:
    """For each device that the draft may take, the split that puts most on the card. The plainest comes first."""
    target = machine.placements[0].target
    placements = [on for on in machine.placements if on.target == target]
    options = []
    for on in placements if resolved.draft else placements[:1]:
        split = _largest_split(resolved, machine, on)
        if split is not None and (option := option_for(resolved, machine, on, split, card, host)):
            options.append(option)
    return options


def option_for(
    resolved: Resolved, machine: Machine, on: Devices, split: Split, card: Card, host: Host
) -> Option | None:
    """None if it does not fit."""
    try:
        fit = fit_on(resolved, machine, on, split)
    except CapacityError:
        return None
    costs = estimated_costs(resolved, on, split, card, host)
    modes = ["ar"]
    if resolved.draft:
        # A draft on the CPU would take its cores and its memory bus from the target's part there.
        modes += ["sd"] if split and not device_of(on.draft).is_accelerator else ["sd", "ssd"]
    speeds = {mode: predicted_speed(resolved.settings, mode, costs, USUAL, resolved.aux_layers) for mode in modes}
    return Option(on, fit, costs, speeds)


def estimated_costs(resolved: Resolved, on: Devices, split: Split, card: Card, host: Host) -> Costs:
    target = resolved.target_on(on.target, split)
    crossings = bool(split) + max(0, split.host_experts - split.host_layers)
    on_host, on_card = host_workload_of(target, _USUAL_LENGTH), workload_of(target, _USUAL_LENGTH)
    verify_s = split_pass_times(on_host, host, on_card, card, crossings)
    draft = resolved.draft_on(on.draft)
    if draft is None:
        return Costs(verify_s, Curve({1: 0.0}))
    work = workload_of(draft, _USUAL_LENGTH)
    is_on_card = device_of(on.draft).is_accelerator
    return Costs(verify_s, pass_times(work, card, 1, 1) if is_on_card else split_pass_times(work, host, None, card, 0))


def asked_split(settings: Settings, architecture: Architecture) -> Split:
    count = len(architecture.layers)
    on_card = count if settings.n_gpu_layers is None else settings.n_gpu_layers
    host_layers = min(own for own in _possible_host_layers(architecture) if own >= count - on_card)
    host_experts = min(count, settings.n_cpu_moe or 0) if _has_experts(architecture) else 0
    return Split(host_layers, host_experts, host_head=on_card == 0)


def splits_by_size(architecture: Architecture) -> list[Split]:
    """Each has more on the card than the one before.

    A byte on the card saves the time of reading it, as often as it is read. So the head and the layers' own weights
    go first, and the routed experts, of which a token reads only a few, go last.
    """
    count = len(architecture.layers) if _has_experts(architecture) else 0
    layers_first = [Split(host_layers, count) for host_layers in reversed(_possible_host_layers(architecture))]
    return [*layers_first, *(Split(0, host_experts) for host_experts in reversed(range(count)))]


def holds(resolved: Resolved, machine: Machine, on: Devices, split: Split) -> bool:
    """Whether the card has room for its part, and for a context of a useful length."""
    settings = resolved.settings
    usual = min(resolved.target.architecture.max_positions, SPLIT_CONTEXT if split else WHOLE_CONTEXT)
    wanted = min(filter(None, (settings.max_model_len, settings.kv_cache_tokens)), default=usual)
    on_card = [need for need in needs_of(resolved, machine, on, split) if need.device == on.target]
    try:
        capacity = capacity_for(resolved.for_split(split), machine, on_card)
    except CapacityError:
        return False
    return capacity.kv_tokens >= wanted


def _largest_split(resolved: Resolved, machine: Machine, on: Devices) -> Split | None:
    if holds(resolved, machine, on, UNSPLIT):
        return UNSPLIT
    splits = splits_by_size(resolved.target.architecture)[:-1]
    held = bisect.bisect_left(splits, True, key=lambda split: not holds(resolved, machine, on, split))
    return splits[held - 1] if held else None


def _has_experts(architecture: Architecture) -> bool:
    return any(needed.experts for needed in architecture.tensors.values())


def _possible_host_layers(architecture: Architecture) -> list[int]:
    """A layer that reads another's cache has to lie on the same device."""
    mixers = [layer.mixer for layer in architecture.layers]
    sources = [mixer.borrows_from if isinstance(mixer, Attention) else None for mixer in mixers]
    return [count for count in range(len(mixers) + 1) if all(own is None or own >= count for own in sources[count:])]
