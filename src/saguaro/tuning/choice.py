"""Picks the mode and the split of the cores that the measured times predict to be fastest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import msgspec

from saguaro.config import Settings
from saguaro.machine import placement
from saguaro.machine.hardware import Hardware
from saguaro.machine.placement import Devices, Layout, Place
from saguaro.models.taps import NO_TAPS, Taps
from saguaro.theory.estimates import Curve
from saguaro.theory.forecast import USUAL_LATE_SHARE, Costs, Rates, tokens_per_second
from saguaro.theory.search import best_recipe, freedom_of, proposal_shape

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


def candidates(settings: Settings, hardware: Hardware, options: Sequence[Devices]) -> list[Layout]:
    """`options` differ in the draft's device alone."""
    usable, fast = hardware.usable, sum(not core.efficient for core in hardware.cores)
    layouts = [placement.taking_turns(settings, hardware, options[0])]
    if 0 < fast < usable and not settings.threads and options[0][0] == "cpu":
        layouts.append(placement.taking_turns(replace(settings, threads=fast), hardware, options[0]))
    # The slow cores of a hybrid processor are a natural share for the draft.
    shares = {max(1, usable // part) for part in (8, 4, 2)} | ({usable - fast} if 0 < fast < usable else set())
    for on in options:
        given = settings.threads or settings.draft_threads or on != ("cpu", "cpu")
        splits = [settings] if given else [replace(settings, draft_threads=share) for share in sorted(shares)]
        # Only a draft that takes time gains from running beside the target, and only if it can.
        if settings.mode != "auto" or (settings.draft != "ngram" and (on != ("cpu", "cpu") or usable > 1)):
            layouts += [placement.side_by_side(split, hardware, on) for split in splits]
    return [layout for layout in layouts if settings.mode in ("auto", layout.mode)]


def likeliest_for_ssd(options: Sequence[Devices]) -> Devices:
    """Without measuring: a GPU of the draft's own, if there is one."""
    return next((on for on in options if on[0] != on[1] and placement.is_gpu(on[1])), options[0])


def choose(
    settings: Settings,
    hardware: Hardware,
    options: Sequence[Devices],
    measure: Callable[[Layout], Costs],
    taps: Taps = NO_TAPS,
) -> Choice:
    """`taps` are the drafter's."""
    turns = placement.taking_turns(settings, hardware, options[0])
    plain = replace(turns, mode="ar")
    if settings.mode == "ar" or not (settings.draft or settings.speculator):
        return Choice(plain, None, "as asked" if settings.mode == "ar" else "no draft was given")
    if settings.speculator:
        remote = replace(turns, mode="ssd", draft=Place(settings.speculator, 0))
        return Choice(
            remote, None if settings.lookahead else replace(measure(plain), draft_s=_UNKNOWN_STEP), "as asked"
        )
    if settings.mode != "auto" and settings.lookahead:
        beside = placement.side_by_side(settings, hardware, likeliest_for_ssd(options))
        return Choice(beside if settings.mode == "ssd" else turns, None, "as asked")

    layouts = [one for one in candidates(settings, hardware, options) if one.mode == "sd" or not taps.reads_cache]
    costs = {layout: measure(layout) for layout in layouts}
    speeds = {layout: _speed(settings, layout.mode, own, USUAL, taps) for layout, own in costs.items()}
    best = next(iter(speeds))
    for layout, speed in speeds.items():
        if speed > MARGIN * speeds[best]:
            best = layout
    if settings.mode != "auto":
        return Choice(best, costs[best], "as asked")
    predicted = {"ar": _speed(settings, "ar", next(iter(costs.values())), USUAL, taps)}
    if _speed(settings, best.mode, costs[best], HOPEFUL, taps) < predicted["ar"]:
        return Choice(plain, None, "this draft is too slow to pay, even if nine guesses in ten were right")
    for layout, speed in speeds.items():
        predicted[layout.mode] = max(speed, predicted.get(layout.mode, 0))
    figures = ", ".join(f"{mode} {speed:.1f}" for mode, speed in predicted.items())
    return Choice(best, costs[best], f"timed passes predict {figures} tokens/s if 3 guesses in 4 are right")


def _speed(settings: Settings, mode: str, costs: Costs, rates: Rates, taps: Taps) -> float:
    freedom = freedom_of(settings, mode, trees=settings.draft != "ngram", reads_states=bool(taps))
    if taps:
        freedom = msgspec.structs.replace(freedom, may_wait=False)  # each layout is judged by what it is for
        rates = replace(rates, late_share=USUAL_LATE_SHARE)
    return float(tokens_per_second(best_recipe(freedom, proposal_shape(settings), 1, costs, rates), costs, rates))
