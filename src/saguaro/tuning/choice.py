"""Picks the mode and the split of the cores that the measured times predict to be fastest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import msgspec

from saguaro.config import Settings
from saguaro.machine import placement
from saguaro.machine.device import device_of
from saguaro.machine.hardware import Hardware
from saguaro.machine.placement import ON_CPU, Devices, Layout, Placement
from saguaro.models.aux_states import NO_AUX_LAYERS, AuxLayers
from saguaro.models.split import UNSPLIT, Split
from saguaro.policy.forecast import USUAL_LATE_SHARE, Costs, Rates, tokens_per_second
from saguaro.policy.search import best_config, search_space_of, tree_config_of
from saguaro.theory.curves import Curve

USUAL = Rates()
# A draft is left out only if it would lose even at this rate. Otherwise the engine finds out as it runs.
HOPEFUL = replace(USUAL, acceptance=0.9)
# A later layout must win by this much. The simpler ones come first, and a split costs prefill its cores.
MARGIN = 1.05
# Another host's draft cannot be probed. The rounds will show its times.
_UNKNOWN_STEP = Curve({1: 1e-5})


@dataclass(frozen=True)
class Choice:
    layout: Layout
    costs: Costs | None  # None where nothing needed measuring
    reason: str


def candidates(
    settings: Settings, hardware: Hardware, options: Sequence[Devices], split: Split = UNSPLIT
) -> list[Layout]:
    """The layouts that are worth timing, the simplest first. `options` differ in the draft's device alone."""
    layouts = []
    if settings.mode in ("auto", "sd"):
        layouts += _in_turns(settings, hardware, options[0], split)
    for on in options:
        # A draft gains from running beside the target only if a core or a GPU is left for it.
        may_gain = on != ON_CPU or hardware.usable > 1
        if settings.mode == "ssd" or (settings.mode == "auto" and may_gain):
            layouts += _side_by_side(settings, hardware, on, split)
    return layouts


def _fast_cores_of_hybrid(hardware: Hardware) -> int | None:
    """None unless the processor has both fast and slow cores."""
    fast = sum(not core.efficient for core in hardware.cores)
    return fast if 0 < fast < hardware.usable else None


def _in_turns(settings: Settings, hardware: Hardware, on: Devices, split: Split) -> list[Layout]:
    """On all the cores, and on a hybrid processor's fast ones alone."""
    layouts = [placement.taking_turns(settings, hardware, on, split)]
    fast = _fast_cores_of_hybrid(hardware)
    if fast and not settings.threads and (split or not device_of(on.target).is_accelerator):
        layouts.append(placement.taking_turns(replace(settings, threads=fast), hardware, on, split))
    return layouts


def _side_by_side(settings: Settings, hardware: Hardware, on: Devices, split: Split) -> list[Layout]:
    """The draft gets an eighth, a quarter or half of the cores, or a hybrid processor's slow ones."""
    if settings.threads or settings.draft_threads or on != ON_CPU:
        return [placement.side_by_side(settings, hardware, on, split)]
    shares = {max(1, hardware.usable // part) for part in (8, 4, 2)}
    if fast := _fast_cores_of_hybrid(hardware):
        shares.add(hardware.usable - fast)
    return [
        placement.side_by_side(replace(settings, draft_threads=share), hardware, on, split) for share in sorted(shares)
    ]


def likeliest_for_ssd(options: Sequence[Devices]) -> Devices:
    """Without measuring: a GPU of the draft's own, if there is one."""
    return next((on for on in options if on.target != on.draft and device_of(on.draft).is_accelerator), options[0])


def choose(
    settings: Settings,
    hardware: Hardware,
    options: Sequence[Devices],
    measure: Callable[[Layout], Costs],
    aux_layers: AuxLayers = NO_AUX_LAYERS,
    split: Split = UNSPLIT,
) -> Choice:
    """`aux_layers` are the drafter's, and `split` is the target's."""
    turns = placement.taking_turns(settings, hardware, options[0], split)
    plain = replace(turns, mode="ar")
    if settings.mode == "ar":
        return Choice(plain, None, "as asked")
    if settings.speculator:
        remote = replace(turns, mode="ssd", draft=Placement(settings.speculator, 0))
        costs = None if settings.lookahead else replace(measure(plain), draft_s=_UNKNOWN_STEP)
        return Choice(remote, costs, "as asked")
    if settings.draft == "ngram" and settings.mode == "auto":
        return Choice(turns, None if settings.lookahead else measure(turns), "it drafts by copying from the text")
    # With the mode and the lookahead both given, nothing needs timing.
    if settings.mode == "sd" and settings.lookahead:
        return Choice(turns, None, "as asked")
    if settings.mode == "ssd" and settings.lookahead:
        return Choice(placement.side_by_side(settings, hardware, likeliest_for_ssd(options), split), None, "as asked")

    layouts = candidates(settings, hardware, options, split)
    if aux_layers.reads_cache:
        layouts = [layout for layout in layouts if not layout.is_side_by_side]
    return _fastest(settings, {layout: measure(layout) for layout in layouts}, aux_layers, plain)


def _fastest(settings: Settings, costs: dict[Layout, Costs], aux_layers: AuxLayers, plain: Layout) -> Choice:
    speeds = {layout: predicted_speed(settings, layout.mode, own, USUAL, aux_layers) for layout, own in costs.items()}
    simplest = best = next(iter(speeds))
    for layout, speed in speeds.items():
        if speed > MARGIN * speeds[best]:
            best = layout
    if settings.mode != "auto":
        return Choice(best, costs[best], "as asked")
    predicted = {"ar": predicted_speed(settings, "ar", costs[simplest], USUAL, aux_layers)}
    if predicted_speed(settings, best.mode, costs[best], HOPEFUL, aux_layers) < predicted["ar"]:
        return Choice(plain, None, "this draft is too slow to pay, even if nine guesses in ten were right")
    for layout, speed in speeds.items():
        predicted[layout.mode] = max(speed, predicted.get(layout.mode, 0))
    figures = ", ".join(f"{mode} {speed:.1f}" for mode, speed in predicted.items())
    return Choice(best, costs[best], f"timed passes predict {figures} tokens/s if 3 guesses in 4 are right")


def predicted_speed(settings: Settings, mode: str, costs: Costs, rates: Rates, aux_layers: AuxLayers) -> float:
    search_space = search_space_of(settings, mode, trees=settings.draft != "ngram", reads_states=bool(aux_layers))
    if aux_layers:
        # In ssd a head may choose to wait for the target's states, which is sd. Here it is judged as drafting ahead.
        search_space = msgspec.structs.replace(search_space, may_wait=False)
        rates = replace(rates, late_share=USUAL_LATE_SHARE)
    config = best_config(search_space, tree_config_of(settings), 1, costs, rates)
    return float(tokens_per_second(config, costs, rates))
