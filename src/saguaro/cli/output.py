"""How the commands show results. Text goes to standard output, and all else to standard error."""

import os
import sys

import typer

from saguaro.errors import SaguaroError
from saguaro.json_types import JsonObject
from saguaro.results import Stats
from saguaro.terminal import fit_for, is_terminal


def show(text: str) -> None:
    sys.stdout.write(fit_for(sys.stdout, text))
    sys.stdout.flush()


def show_aside(text: str) -> None:
    """Text of the model's that is no part of its answer."""
    text = fit_for(sys.stderr, text)
    sys.stderr.write(typer.style(text, dim=True) if is_terminal(sys.stderr) else text)
    sys.stderr.flush()


def note(line: str) -> None:
    sys.stderr.write(fit_for(sys.stderr, f"{line}\n"))
    sys.stderr.flush()


def complain(error: SaguaroError | str) -> None:
    note(f"Error: {error}")


def report(stats: Stats) -> None:
    parts = [f"{stats.tokens_per_second:.1f} tokens/s", f"{stats.tokens_per_round:.2f} tokens a round"]
    if stats.cache_hits + stats.cache_misses:
        parts.append(f"hit rate {stats.hit_rate:.2f}")
    note(f"[{', '.join(parts)}, first token after {stats.ttft_s:.2f} s]")


def table(rows: list[JsonObject]) -> None:
    """Rows with the same keys, aligned under those. A zero is left blank."""
    if rows:
        cells = [[_cell(value) for value in row.values()] for row in rows]
        lines = [list(rows[0]), *cells]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        show("\n" + "".join("  ".join(map(str.rjust, line, widths)) + "\n" for line in lines))


def _cell(value: object) -> str:
    return f"{value:.1f}" if isinstance(value, float) else str(value or "")


def die(error: SaguaroError) -> None:
    """Ends the process from any thread, whatever the main one is waiting for."""
    complain(error)
    os._exit(1)
