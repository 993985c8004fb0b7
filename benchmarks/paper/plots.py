"""Draws the studies."""

import itertools
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, ScalarFormatter

from benchmarks.paper.hit_rates import BUDGET

Points = list[dict[str, Any]]
_COLOURS = {"probability": "C0", "geometric": "C1", "uniform": "C2"}
_LABELS = {
    "budget": "outcomes cached a round (B)",
    "miss_rate": "miss rate",
    "hit_rate": "hit rate",
    "temperature": "temperature",
    "tokens_per_round": "tokens a round",
    "c": "C of Saguaro sampling",
    "predicted": "predicted tokens/s at the paper's latencies",
    "batch": "batch size",
    "tokens_per_second": "tokens/s of the batch",
    "each": "tokens/s of one sequence",
    "latency_ms": "ms a token, for one sequence",
}


def _line(axes: Axes, points: Points, x: str, y: str, where: dict[str, Any], **style: Any) -> None:
    chosen = [point for point in points if all(point[key] == value for key, value in where.items())]
    axes.plot([point[x] for point in chosen], [point[y] for point in chosen], marker="o", markersize=3.5, **style)
    axes.set(xlabel=_LABELS[x], ylabel=_LABELS[y])
    axes.grid(visible=True, alpha=0.25)


def _figure(title: str, panels: int) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(4.6 * panels, 3.8), layout="constrained", dpi=100)
    figure.suptitle(title)
    return figure, list(figure.subplots(1, panels))


def _log_x(axes: Axes, ticks: set[int]) -> None:
    axes.set_xscale("log")
    axes.set_xticks(sorted(ticks))
    axes.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())


def hit_rates(points: Points, folder: Path) -> None:
    points = [point | {"miss_rate": 1 - point["hit_rate"]} for point in points]
    styles = [
        ({"coupling": coupling, "planner": planner, "c": 1}, {"color": colour, "linestyle": dashes})
        for (coupling, dashes), (planner, colour) in itertools.product(
            (("gumbel", "-"), ("rejection", "--")), _COLOURS.items()
        )
    ]
    figure, panels = _figure("Miss rate against fan-out, K = 5", 2)
    for (axes, temperature), (where, style) in itertools.product(zip(panels, (0, 1), strict=True), styles):
        label = f"{where['coupling']}, {where['planner']}"
        _line(axes, points, "budget", "miss_rate", where | {"temperature": temperature}, label=label, **style)
        axes.set(title=f"temperature {temperature}", ylim=(0, 0.55))
        _log_x(axes, {point["budget"] for point in points})
    panels[0].legend(fontsize=8)
    figure.savefig(folder / "fan-out.png")

    figure, (left, right) = _figure("Hit rate and tokens a round against temperature, K = 5, B = 18", 2)
    for where, style in styles:
        where = where | {"budget": BUDGET}
        _line(left, points, "temperature", "hit_rate", where, label=f"{where['coupling']}, {where['planner']}", **style)
        if where["planner"] == "probability":
            style = style | {"color": "black", "label": f"{where['coupling']}, any planner"}
            _line(right, points, "temperature", "tokens_per_round", where, **style)
    left.legend(fontsize=8)
    right.legend(fontsize=8)
    figure.savefig(folder / "temperature.png")

    figure, panels = _figure("Saguaro sampling: rejection, geometric fan-out, temperature 1", 3)
    where = {"coupling": "rejection", "planner": "geometric", "temperature": 1, "budget": BUDGET}
    for axes, figure_name in zip(panels, ("hit_rate", "tokens_per_round", "predicted"), strict=True):
        _line(axes, points, "c", figure_name, where)
    figure.savefig(folder / "saguaro-sampling.png")


def speeds(points: Points, folder: Path) -> None:
    points = [point | {"each": point["tokens_per_second"] / point["batch"]} for point in points]
    points = [point | {"latency_ms": 1000 / point["each"]} for point in points]
    figure, (left, right) = _figure("Simulated model time: 18 ms + 0.03 a row to verify, 2.7 + 0.003 to draft", 2)
    for name in dict.fromkeys(point["name"] for point in points):
        _line(left, points, "batch", "each", {"name": name}, label=name)
        _line(right, points, "latency_ms", "tokens_per_second", {"name": name}, label=name)
    _log_x(left, {point["batch"] for point in points})
    left.set(title="Speed against batch size", ylim=(0, None))
    right.set(title="Throughput against latency")
    right.legend(fontsize=8)
    figure.savefig(folder / "batch.png")
