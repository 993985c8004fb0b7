"""Turns runs into figures: medians, and ratios of medians with a paired bootstrap interval."""

from collections.abc import Callable, Sequence
from statistics import median

import numpy as np
from rich import box
from rich.table import Table

from saguaro.bench.contestants import Contestant, Peer, Run
from saguaro.json_types import JsonObject
from saguaro.results import Stats, ratio

_RESAMPLES = 2000
# Even the whole range of n runs misses the true median 2 times in 2**n, so fewer give no 95% interval.
_FEWEST_FOR_95_PERCENT = 6


def ratio_of_medians(ours: Sequence[float], theirs: Sequence[float]) -> tuple[float, float, float]:
    """The ratio, and the ends of its 95% interval. The two lists are paired by position."""
    picks = np.random.default_rng(0).integers(len(ours), size=(_RESAMPLES, len(ours)))
    above, below = (np.median(np.array(side)[picks], 1) for side in (ours, theirs))
    low, high = np.percentile(above / np.maximum(below, 1e-12), [2.5, 97.5])
    return ratio(median(ours), median(theirs)), float(low), float(high)


def _spread_of(runs: int) -> str | None:
    """What the two ends beside a ratio mean."""
    if runs == 1:
        return None
    return "range" if runs < _FEWEST_FOR_95_PERCENT else "95% interval"


def _comparison(ours: Sequence[float], theirs: Sequence[float]) -> tuple[float, float | None, float | None]:
    if len(ours) >= _FEWEST_FOR_95_PERCENT:
        return ratio_of_medians(ours, theirs)
    middle = ratio(median(ours), median(theirs))
    if len(ours) == 1:
        return middle, None, None
    each = list(map(ratio, ours, theirs))
    return middle, min(each), max(each)


def summarize(table: Sequence[Contestant], runs: dict[Contestant, list[Run]]) -> list[JsonObject]:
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
                "against": {rival.name: _comparison(speeds[one], speeds[rival]) for rival in rivals},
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


def _share_of_same_texts(runs: list[Run], baseline: list[Run]) -> float:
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
