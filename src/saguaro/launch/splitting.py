"""Decides whether the target is split between a card and the CPU, and how.

Another split rounds differently, and so may give other text. So the choice does not depend on the mode, and the
first one is kept for later starts.
"""

import contextlib
from dataclasses import replace
from pathlib import Path

import msgspec

from saguaro.launch.fitting import Fit, Machine, fit_on, fits_of
from saguaro.launch.resolve import Resolved, with_local_draft
from saguaro.launch.split_options import Option, asked_split, holds, option_for, options_of
from saguaro.machine.device import device_of
from saguaro.machine.placement import Devices, Layout
from saguaro.models.split import UNSPLIT, Split
from saguaro.policy.cards import CARDS, Host, card_named
from saguaro.storage import cache_path, keep

VERSION = 1
# A card that is not in the table is taken to be like this one.
_USUAL_CARD = CARDS["rtx4070"]
# The user is told if another split would now be this much faster than the one that is kept.
_WORTH_TELLING = 1.1


class _Stored(msgspec.Struct):
    version: int
    split: Split
    draft_device: str


def placed(resolved: Resolved, machine: Machine) -> dict[Devices, Fit]:
    """The placements that fit, or CapacityError. All have the target on one device, with one split."""
    if resolved.settings.asks_for_split:
        return _as_asked(resolved, machine)
    if not _may_split(resolved, machine):
        return fits_of(resolved, machine)
    if chosen := _chosen(resolved, machine):
        return {chosen.devices: chosen.fit}
    # A draft goes on the card only if that leaves a context of a useful length.
    fits = fits_of(resolved, machine)
    return {on: fit for on, fit in fits.items() if holds(resolved, machine, on, UNSPLIT)} or fits


def remember(resolved: Resolved, machine: Machine, layout: Layout) -> None:
    """Keeps the first choice for this model, card and draft."""
    is_on_card = layout.target.device == machine.placements[0].target
    if is_on_card and _may_split(resolved, machine) and not resolved.settings.asks_for_split:
        path = _path(resolved, machine)
        if _read(path) is None:
            keep(path, msgspec.json.encode(_Stored(VERSION, layout.target.split, layout.draft.device)))


def _may_split(resolved: Resolved, machine: Machine) -> bool:
    has_own_memory = device_of(machine.placements[0].target).has_own_memory
    return has_own_memory and resolved.settings.tensor_parallel_size == 1 and not resolved.aux_layers.reads_cache


def _as_asked(resolved: Resolved, machine: Machine) -> dict[Devices, Fit]:
    on = machine.placements[0]
    if resolved.target_on(on.target).kind.maps_weights:
        warning = "n_gpu_layers and n_cpu_moe do nothing here, since the whole model runs on the CPU."
        return {own: replace(fit, warnings=(*fit.warnings, warning)) for own, fit in fits_of(resolved, machine).items()}
    split = asked_split(resolved.settings, resolved.target.architecture)
    if not split:
        return fits_of(
            resolved, replace(machine, placements=[own for own in machine.placements if own.target == on.target])
        )
    return {on: fit_on(resolved, machine, on, split)}


def _chosen(resolved: Resolved, machine: Machine) -> Option | None:
    """None if the model is not to be split."""
    card_device = machine.placements[0].target
    stored = _read(_path(resolved, machine))
    is_small = any(holds(resolved, machine, on, UNSPLIT) for on in machine.placements if on.target == card_device)
    if is_small and not (stored and stored.split):
        return None
    if resolved.settings.mode == "ar" and not resolved.settings.speculator:
        # The draft keeps its room on the card, so that the text is that of the other modes.
        resolved = with_local_draft(resolved)
    card = card_named(machine.card_name(card_device)) or _USUAL_CARD
    host = Host(cores=machine.hardware.usable)
    best = max(options_of(resolved, machine, card, host), key=lambda option: option.speed, default=None)
    if stored is None:
        return best

    on = Devices(card_device, stored.draft_device)
    kept = None
    if on in machine.placements and holds(resolved, machine, on, stored.split):
        kept = option_for(resolved, machine, on, stored.split, card, host)
    if kept is None:
        return best and _with_warning(
            best,
            "Less memory is free than at this model's first start, so more of it is on the CPU this time, "
            "which rounds differently.",
        )
    if best and best.speed > _WORTH_TELLING * kept.speed:
        return _with_warning(
            kept,
            "The card now has room for more of this model. The split of its first start is kept, "
            "so that the text stays the same; `saguaro cache clear` forgets it.",
        )
    return kept


def _with_warning(option: Option, warning: str) -> Option:
    return replace(option, fit=replace(option.fit, warnings=(*option.fit.warnings, warning)))


def _path(resolved: Resolved, machine: Machine) -> Path:
    settings, card_device = resolved.settings, machine.placements[0].target
    target = resolved.target_on(card_device)
    sizes = (settings.max_model_len, settings.kv_cache_tokens, settings.max_num_seqs, settings.gpu_memory_utilization)
    draft = (resolved.asked_draft, settings.draft_quantization, settings.draft_device)
    model = (target.checkpoint.identity, target.precision, target.backend)
    return cache_path("splits", model, machine.card_name(card_device), sizes, draft)


def _read(path: Path) -> _Stored | None:
    with contextlib.suppress(OSError, msgspec.DecodeError):
        stored = msgspec.json.decode(path.read_bytes(), type=_Stored)
        return stored if stored.version == VERSION else None
    return None
