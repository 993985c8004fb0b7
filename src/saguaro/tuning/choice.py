"""Picks the mode and the split of the cores that the measured times predict to be fastest."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from saguaro.config import Settings
from saguaro.machine import placement
from saguaro.machine.hardware import Hardware
from saguaro.machine.placement import Layout
from saguaro.theory.estimates import Curve
from saguaro.theory.forecast import Costs, Rates, best_recipe, tokens_per_second

# Nothing has been drafted yet, so these are a small sibling's usual rates.
USUAL = Rates(acceptance=0.75, hit_rate=0.9, lookahead=5, budget=18)
# A draft is left out only if it would lose even at this rate. Otherwise the engine finds out as it runs.
HOPEFUL = replace(USUAL, acceptance=0.9)
# A later layout must win by this much. The simpler ones come first, and a split costs prefill its cores.
MARGIN = 1.05


@dataclass(frozen=True)
class Choice:
    layout: Layout
    verify_s: Curve | None  # None where nothing needed measuring
    reason: str


def candidates(settings: Settings, hardware: Hardware, on: tuple[str, str]) -> list[Layout]:
    usable, fast = hardware.usable, sum(not core.efficient for core in hardware.cores)
    layouts = [placement.taking_turns(settings, hardware, on)]
    if 0 < fast < usable and not settings.threads:
        layouts.append(placement.taking_turns(replace(settings, threads=fast), hardware, on))
    if settings.threads or settings.draft_threads or on != ("cpu", "cpu"):
        splits = [settings]
    else:
        # The slow cores of a hybrid processor are a natural share for the draft.
        shares = {max(1, usable // part) for part in (8, 4, 2)} | ({usable - fast} if 0 < fast < usable else set())
        splits = [replace(settings, draft_threads=share) for share in sorted(shares)]
    layouts += [placement.side_by_side(split, hardware, on) for split in splits]
    if settings.mode != "auto":
        return [layout for layout in layouts if layout.mode == settings.mode]
    # Only a draft that takes time gains from hardware of its own, and only if there is some.
    spare = settings.draft != "ngram" and (on[0] != on[1] or (on[0] == "cpu" and usable > 1))
    return [layout for layout in layouts if spare or layout.mode == "sd"]


def choose(settings: Settings, hardware: Hardware, on: tuple[str, str], measure: Callable[[Layout], Costs]) -> Choice:
    plain = replace(placement.taking_turns(settings, hardware, on), mode="ar")
    if settings.mode == "ar" or settings.draft is None:
        return Choice(plain, None, "as asked" if settings.mode == "ar" else "no draft was given")
    if settings.mode != "auto" and settings.lookahead:
        arrange = placement.side_by_side if settings.mode == "ssd" else placement.taking_turns
        return Choice(arrange(settings, hardware, on), None, "as asked")

    costs = {layout: measure(layout) for layout in candidates(settings, hardware, on)}
    speeds = {layout: _speed(layout.mode, own, USUAL) for layout, own in costs.items()}
    best = next(iter(speeds))
    for layout, speed in speeds.items():
        if speed > MARGIN * speeds[best]:
            best = layout
    if settings.mode != "auto":
        return Choice(best, costs[best].verify_s, "as asked")
    predicted = {"ar": _speed("ar", next(iter(costs.values())), USUAL)}
    if _speed(best.mode, costs[best], HOPEFUL) < predicted["ar"]:
        return Choice(plain, None, "this draft is too slow to pay, even if nine guesses in ten were right")
    for layout, speed in speeds.items():
        predicted[layout.mode] = max(speed, predicted.get(layout.mode, 0))
    figures = ", ".join(f"{mode} {speed:.1f}" for mode, speed in predicted.items())
    return Choice(best, costs[best].verify_s, f"timed passes predict {figures} tokens/s if 3 guesses in 4 are right")


def _speed(mode: str, costs: Costs, rates: Rates) -> float:
    return tokens_per_second(best_recipe(mode, 1, costs, rates, most_lookahead=8), costs, rates)
