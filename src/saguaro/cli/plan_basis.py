"""The times and rates that `saguaro plan` starts from: given, recorded in a run, or estimated from names."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from saguaro.errors import OptionError
from saguaro.json_types import JsonObject
from saguaro.policy.cards import CARDS, Card, pass_times
from saguaro.policy.forecast import USUAL_LATE_SHARE, Costs, Rates, SpeculationConfig, tokens_per_second
from saguaro.policy.search import AUTOMATIC, best_config
from saguaro.speculation.config import SearchSpace
from saguaro.theory.curves import Curve

# The engine's own time, which a model's time leaves out, as the paced benchmark shows it on one Zen 4 core.
_OWN_ROUND_S = Curve({1: 0.0013, 16: 0.0026})  # by batch size
_OWN_STEP_S = Curve({1: 0.00065, 256: 0.001})  # by rows

# A model of its own; a head that steps, such as EAGLE-3 or MTP; one that drafts a block; one that only takes turns.
DRAFTERS = ("model", "head", "block", "assistant")


@dataclass(frozen=True)
class Basis:
    costs: Callable[[int], Costs]  # by batch size
    rates: Rates
    notes: list[str] = field(default_factory=list)
    checks: list[JsonObject] = field(default_factory=list)  # predictions beside what a run measured
    has_hit_rate: bool = False
    interruptible: bool = True
    drafter: str = "model"

    @property
    def modes(self) -> tuple[str, ...]:
        return ("ar", "sd") if self.drafter == "assistant" else ("ar", "sd", "ssd")

    @property
    def assumptions(self) -> list[str]:
        """What the kind of drafter adds to the speed model."""
        late = (
            f"In ssd it drafts before the target's states have come, and keeps {self.rates.late_share:.2f} of its "
            "acceptance (--late-share). It then goes through each hit again, while that is verified."
        )
        return {
            "model": [],
            "head": ["The draft is a head.", late],
            "block": ["The draft's time is that of a whole block, and every place in it is taken to be as good.", late],
            "assistant": ["The draft reads the target's cache, so it cannot draft ahead."],
        }[self.drafter]

    def with_drafter(self, drafter: str | None, late_share: float | None) -> "Basis":
        if drafter not in (None, *DRAFTERS):
            raise OptionError(f"--drafter must be one of {', '.join(DRAFTERS)}, not {drafter!r}")
        drafter = drafter or self.drafter
        if drafter not in ("head", "block"):
            if late_share is not None:
                raise OptionError("--late-share is for a head or a block drafter; see --drafter")
            return replace(self, drafter=drafter, rates=replace(self.rates, late_share=1.0))
        is_measured = drafter == self.drafter and self.has_hit_rate
        late_share = _share("late-share", late_share, self.rates.late_share if is_measured else USUAL_LATE_SHARE)

        def costs(batch: int) -> Costs:
            own = self.costs(batch)
            return replace(own, pick_s=(own.pick_s or _OWN_STEP_S) if drafter == "block" else None)

        return replace(self, drafter=drafter, costs=costs, rates=replace(self.rates, late_share=late_share))

    def with_times(self, verify_ms: str | None, draft_ms: str | None) -> "Basis":
        changes: JsonObject = {}
        if verify_ms is not None:
            changes["verify_s"] = _curve(verify_ms)
        if draft_ms is not None:
            changes["draft_s"] = _with_own_time(_curve(draft_ms))
        return replace(self, costs=lambda batch: replace(self.costs(batch), **changes))

    def with_rates(self, acceptance: float | None, hit_rate: float | None, lookahead: int, budget: int) -> "Basis":
        rates = replace(self.rates, acceptance=_share("acceptance", acceptance, self.rates.acceptance))
        if hit_rate is not None or not self.has_hit_rate:
            hit_rate = _share("hit-rate", hit_rate, Rates().hit_rate)
            rates = replace(rates, hit_rate=hit_rate, lookahead=lookahead, budget=budget)
        return replace(self, rates=rates)

    def best(self, mode: str, batch: int, trees: bool) -> JsonObject:
        costs = self.costs(batch)
        if mode == "ar":  # most of the engine's own time goes to drafted tokens
            costs = Costs(costs.verify_s, costs.draft_s)
        search_space = SearchSpace(mode, trees, interruptible=self.interruptible, reads_states=self.drafter != "model")
        return _row(best_config(search_space, AUTOMATIC, batch, costs, self.rates), costs, self.rates)


def given(verify_ms: str | None, draft_ms: str | None, acceptance: float | None) -> Basis:
    if verify_ms is None or draft_ms is None or acceptance is None:
        raise OptionError(
            "give a MODEL with --draft and --gpu; or --verify-ms, --draft-ms and --acceptance; or a recorded --run"
        )
    return Basis(lambda batch: Costs(_curve(verify_ms), _with_own_time(_curve(draft_ms)), _OWN_ROUND_S), Rates())


def card_of(name: str | None, gb_per_s: float | None, tflops: float | None) -> Card:
    for flag, value in (("gb-per-s", gb_per_s), ("tflops", tflops)):
        if value is not None and not 1e-3 <= value <= 1e9:
            raise OptionError(f"--{flag} must be a positive number, not {value}")
    known = CARDS.get("".join(filter(str.isalnum, name or "")).lower())
    if known is not None:
        return Card(gb_per_s or known.gb_per_s, tflops or known.tflops, known.memory_gb)
    if gb_per_s is None or tflops is None:
        unknown = f"the card {name!r} is not known; " if name else ""
        raise OptionError(f"{unknown}give --gpu as one of {', '.join(CARDS)}, or both --gb-per-s and --tflops")
    return Card(gb_per_s, tflops, math.inf)


def estimated(
    model: str, draft: str | None, card: Card, ranks: int, quantization: str | None, context: int, run: Path | None
) -> Basis:
    """A recorded run gives the rates, which do not depend on the hardware."""
    if draft is None:
        raise OptionError("give the --draft to go with the model")
    from saguaro.launch.workloads import workloads_of
    from saguaro.models.heads.assistant import Assistant
    from saguaro.models.heads.dflash import DFlash
    from saguaro.models.heads.head import Head

    target_load, draft_load, shape = workloads_of(model, draft, quantization, context)
    kinds = ((DFlash, "block"), (Assistant, "assistant"), (Head, "head"))
    drafter = next((name for kind, name in kinds if isinstance(shape, kind)), "model")
    rows_each = shape.block_size if isinstance(shape, DFlash) else 1

    def costs(batch: int) -> Costs:
        pass_s = pass_times(draft_load, card, 1, batch)
        draft_s = _with_own_time(Curve({count: float(pass_s(count * rows_each)) for count in pass_s.points}))
        return Costs(pass_times(target_load, card, ranks, batch), draft_s, _OWN_ROUND_S)

    times_ms = [1000 * float(curve(1)) for curve in (costs(1).verify_s, costs(1).draft_s)]
    notes = [
        "These figures are estimates, from the two configs and the card's data sheet. Nothing was run.",
        "A target pass would take {:.1f} ms, and a draft step {:.1f} ms.".format(*times_ms),
    ]
    if target_load.weight_bytes > ranks * card.memory_gb * 1e9:
        need, have = target_load.weight_bytes / 1e9, ranks * card.memory_gb
        notes.append(f"The target does not fit: its weights take {need:.0f} GB, and the cards hold {have:.0f} GB.")
        notes.append("--memory GB shows how it would be split between one card and the CPU.")
    if run is not None:
        return replace(recorded(run), costs=costs, notes=notes, drafter=drafter)
    return Basis(
        costs, Rates(), [*notes, "Rates that are not given are those of a usual small sibling."], drafter=drafter
    )


def recorded(path: Path) -> Basis:
    """A run's costs and rates, and the prediction beside the measurement for each engine in it."""
    from saguaro.bench.round_log import Recording, read_round_log

    recordings = read_round_log(path)
    drafting = [source for source, one in recordings.items() if source.mode != "ar" and one.has_drafts]
    if not drafting:
        raise OptionError(f"{path} has no round of sd or ssd in which anything was drafted")
    checks = []
    for source, whole in recordings.items():
        part = whole.at_batch(max(len(round.sequences) for round in whole.rounds))
        row = _row(part.config(source), whole.costs(), part.rates(source))
        checks.append({"target on": source.target, **row, "measured": part.tokens_per_second})
    # The rates come from the last engine in ssd, or without one from the last in sd.
    in_ssd = [source for source in drafting if source.mode == "ssd"]
    chosen = (in_ssd or drafting)[-1]
    alike = [round for source, one in recordings.items() if source.target == chosen.target for round in one.rounds]
    costs = Recording(alike).costs()
    own = recordings[chosen]
    if costs.pick_s:
        drafter = "block"
    elif own.has_late_choices:
        drafter = "head"
    else:
        drafter = "model"
    return Basis(
        lambda batch: costs,
        own.rates(chosen),
        checks=checks,
        has_hit_rate=bool(own.hits),
        interruptible=chosen.interruptible,
        drafter=drafter,
    )


def _row(config: SpeculationConfig, costs: Costs, rates: Rates) -> JsonObject:
    shown = {name: getattr(config, name) for name in ("mode", "batch", "lookahead", "tree_nodes", "budget", "backup")}
    return shown | {"predicted": float(tokens_per_second(config, costs, rates))}


def _with_own_time(step_s: Curve) -> Curve:
    rows = {*step_s.points, *_OWN_STEP_S.points}
    return Curve({count: float(step_s(count) + _OWN_STEP_S(count)) for count in (*rows, 2 * max(rows))})


def _share(name: str, value: float | None, default: float) -> float:
    if value is not None and not 0 <= value <= 1:
        raise OptionError(f"--{name} must be from 0 to 1, not {value}")
    return default if value is None else value


def _curve(text: str) -> Curve:
    try:
        pairs = [part.split(":") for part in text.split(",")] if ":" in text else [["1", text]]
        points = {int(rows): float(ms) / 1000 for rows, ms in pairs}
    except ValueError:
        points = {}
    if not points or not all(0 < rows < 1e9 and 1e-12 < seconds < 1e6 for rows, seconds in points.items()):
        raise OptionError(f"a time is a positive MS, or ROWS:MS,ROWS:MS where rows are not free, not {text!r}")
    return Curve(points)
