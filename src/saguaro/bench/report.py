"""Turns runs into figures: median speeds, and paired ratios with an interval that counts the machine's drift."""

from collections.abc import Callable, Sequence
from math import exp, sqrt
from statistics import median, stdev

import numpy as np
from rich import box
from rich.table import Table

from saguaro.bench.contestants import Contestant, Peer, Trial
from saguaro.json_types import JsonObject
from saguaro.results import Stats, ratio

# Neighbouring runs meet the machine in the same state, so they are not independent. The interval therefore comes from
# the means of a few long stretches of runs (the method of batch means).
_STRETCHES = 3
_STUDENT_T = 4.303  # for 95%, with one degree of freedom fewer than there are stretches
# A stretch needs a run in each order of the contestants.
_FEWEST_FOR_95_PERCENT = 2 * _STRETCHES


def paired_ratio(ours: Sequence[float], theirs: Sequence[float]) -> tuple[float, float | None, float | None]:
    """The geometric mean of the ratios of paired runs, which are given in order of time, and two ends around it.

    The ends are those of a 95% interval, or of the range where there are too few runs for that.
    """
    if min(*ours, *theirs) <= 0:  # a run that decoded nothing
        return ratio(median(ours), median(theirs)), None, None
    logs = np.log(np.divide(ours, theirs))
    middle = logs.mean()
    if len(logs) == 1:
        return exp(middle), None, None
    if len(logs) < _FEWEST_FOR_95_PERCENT:
        return exp(middle), exp(logs.min()), exp(logs.max())
    means = [float(stretch.mean()) for stretch in np.array_split(logs, _STRETCHES)]
    margin = _STUDENT_T * stdev(means) / sqrt(_STRETCHES)
    return exp(middle), exp(middle - margin), exp(middle + margin)


def _spread_of(runs: int) -> str | None:
    """What the two ends beside a ratio mean."""
    if runs == 1:
        return None
    return "range" if runs < _FEWEST_FOR_95_PERCENT else "95% interval"


def summarize(table: Sequence[Contestant], runs: dict[Contestant, list[Trial]]) -> list[JsonObject]:
    """A row for each contestant, compared with the first, and with the fastest peer or else with sd."""
    speeds = {one: [run.decode_speed for run in runs[one]] for one in table}
    rivals = _rivals(table, speeds)
    rows = []
    for one in table:
        total = sum((stats for run in runs[one] for stats in run.stats), Stats())
        error = next((run.error for run in runs[one] if run.error), None)
        rows.append(
            {
                "name": one.name,
                "hardware": one.hardware,
                "error": error,
                "tokens_per_second": median(speeds[one]),
                "against": {rival.name: paired_ratio(speeds[one], speeds[rival]) for rival in rivals},
                "spread": _spread_of(len(runs[one])),
                "tokens_per_round": total.tokens_per_round if total.rounds else None,
                "hit_rate": total.hit_rate if total.cache_hits + total.cache_misses and not error else None,
                "draft_wait_ms": 1000 * total.draft_wait_s / total.rounds if total.drafted_tokens else None,
                "ttft_s": median(stats.ttft_s for run in runs[one] for stats in run.stats),
                "same_text": _share_of_same_texts(runs[one], runs[table[0]]),
                "speeds": speeds[one],
                "wall_s": [run.wall_s for run in runs[one]],
            }
        )
    return rows


def _rivals(table: Sequence[Contestant], speeds: dict[Contestant, list[float]]) -> list[Contestant]:
    baseline = table[0]
    peers = [one for one in table if isinstance(one, Peer)]
    if peers:
        by_speed = sorted(peers, key=lambda peer: median(speeds[peer]))
        return [baseline, by_speed[-1]]
    return [baseline, *(one for one in table if one.name == "sd")]


def _share_of_same_texts(runs: list[Trial], baseline: list[Trial]) -> float:
    ours = [text for run in runs for text in run.texts]
    theirs = [text for run in baseline for text in run.texts]
    return float(np.mean([a == b for a, b in zip(ours, theirs, strict=True)]))


def as_table(rows: list[JsonObject], shown: Callable[[str], str]) -> Table:
    """`shown` makes a name that the user gave safe to print."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    figures = {
        "tokens_per_round": ("tokens\na round", ".2f"),
        "hit_rate": ("hit\nrate", ".2f"),
        "draft_wait_ms": ("wait ms\na round", ".1f"),
        "ttft_s": ("first\ntoken s", ".2f"),
        "same_text": ("same\ntext", ".0%"),
    }
    spread = f"\n({rows[0]['spread']})" if rows[0]["spread"] else ""
    ratios = [f"against {shown(name)}{spread}" for name in rows[0]["against"]]
    for heading in ("", "runs on", "tokens/s", *ratios, *(heading for heading, _ in figures.values())):
        table.add_column(heading, justify="left" if heading in ("", "runs on") else "right")
    for row in rows:
        table.add_row(
            shown(row["name"]) + (" (failed)" if row["error"] else ""),
            row["hardware"],
            f"{row['tokens_per_second']:.2f}",
            *(_as_text(*comparison) for comparison in row["against"].values()),
            *("" if row[key] is None else format(row[key], form) for key, (_, form) in figures.items()),
        )
    return table


def _as_text(middle: float, low: float | None, high: float | None) -> str:
    return f"{middle:.2f}" if low is None else f"{middle:.2f} ({low:.2f}-{high:.2f})"
