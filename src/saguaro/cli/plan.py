"""saguaro plan"""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from saguaro.cli import output
from saguaro.errors import OptionError
from saguaro.theory.estimates import Curve
from saguaro.theory.forecast import Costs, Rates, Recipe, best_recipe, tokens_per_second

_TIMES = "MS, or ROWS:MS,ROWS:MS where rows are not free"


def plan(
    verify_ms: Annotated[str | None, typer.Option(help=f"One target pass: {_TIMES}.")] = None,
    draft_ms: Annotated[str | None, typer.Option(help=f"One draft step: {_TIMES}.")] = None,
    acceptance: Annotated[float | None, typer.Option(help="The chance that a drafted token is accepted.")] = None,
    hit_rate: Annotated[float | None, typer.Option(help="At --lookahead and --cache-budget; by default 0.85.")] = None,
    lookahead: Annotated[int, typer.Option(min=1, max=32, help="The K at which the hit rate holds.")] = 5,
    cache_budget: Annotated[int, typer.Option(min=1, help="The B at which the hit rate holds.")] = 18,
    run: Annotated[Path | None, typer.Option(help="Take what is not given from a bench --round-log file.")] = None,
    batch: Annotated[list[int] | None, typer.Option(min=1, max=256, help="A batch size; by default 1 to 32.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Predict each mode's speed by batch size, with its best K, B and backup. No model is loaded."""
    checks: list[dict[str, Any]] = []
    costs, rates = Costs(Curve({1: 0}), Curve({1: 0})), Rates(0, 0, lookahead, cache_budget)
    if run is not None:
        costs, rates, checks = _recorded(run)
    elif verify_ms is None or draft_ms is None or acceptance is None:
        raise OptionError("give --verify-ms, --draft-ms and --acceptance, or a recorded --run")
    costs = replace(costs, verify_s=_curve(verify_ms) or costs.verify_s, draft_s=_curve(draft_ms) or costs.draft_s)
    if hit_rate is not None or not rates.hit_rate:
        rates = Rates(rates.acceptance, _share("hit-rate", hit_rate, 0.85), lookahead, cache_budget)
    rates = replace(rates, acceptance=_share("acceptance", acceptance, rates.acceptance))

    best = [
        best_recipe(mode, size, costs, rates) for size in batch or (1, 2, 4, 8, 16, 32) for mode in ("ar", "sd", "ssd")
    ]
    rows = [asdict(recipe) | {"predicted": tokens_per_second(recipe, costs, rates)} for recipe in best]
    if as_json:
        output.show(json.dumps({"version": 1, "rates": asdict(rates), "best": rows, "recorded": checks}) + "\n")
        return
    known = f"{rates.hit_rate:.2f} at K = {rates.lookahead}, B = {rates.budget}"
    output.show(f"Acceptance {rates.acceptance:.2f}; hit rate {known}.\n")
    output.show(
        "Tokens/s of the whole batch. The target has the same hardware in each mode; ssd's draft has its own.\n"
    )
    for table in (rows, checks):
        output.table(table)


def _share(name: str, value: float | None, default: float) -> float:
    if value is not None and not 0 <= value <= 1:
        raise OptionError(f"--{name} must be from 0 to 1, not {value}")
    return default if value is None else value


def _curve(text: str | None) -> Curve | None:
    if text is None:
        return None
    try:
        pairs = [part.split(":") for part in text.split(",")] if ":" in text else [["1", text]]
        points = {int(rows): float(ms) / 1000 for rows, ms in pairs}
    except ValueError:
        points = {}
    if not points or not all(rows > 0 and 0 < seconds < 1e6 for rows, seconds in points.items()):
        raise OptionError(f"a time is a positive {_TIMES}, not {text!r}")
    return Curve(points)


def _recorded(path: Path) -> tuple[Costs, Rates, list[dict[str, Any]]]:
    """A run's costs and rates, and the prediction beside the measurement for each engine in it."""
    from saguaro.bench.round_log import Recording, read_round_log

    recordings = read_round_log(path)
    drafting = sorted((source for source in recordings if source.mode != "ar"), key=lambda source: source.mode)
    if not drafting:
        raise OptionError(f"{path} has no round of sd or ssd to learn from")
    checks = []
    for source, whole in recordings.items():
        size = max(len(round.sequences) for round in whole.rounds)
        part = whole.at_batch(size)
        recipe = Recipe(source.mode, size, source.lookahead, source.budget, "draft" * (source.mode == "ssd"))
        predicted = tokens_per_second(recipe, whole.costs(), part.rates(source.lookahead, source.budget))
        checks.append(
            {"target on": source.target, **asdict(recipe), "predicted": predicted, "measured": part.tokens_per_second}
        )
    chosen = drafting[-1]
    alike = [round for source, one in recordings.items() if source.target == chosen.target for round in one.rounds]
    return Recording(alike).costs(), recordings[chosen].rates(chosen.lookahead, chosen.budget), checks
