"""How the commands show results. Text goes to standard output, and all else to standard error.

No text may drive a terminal, whose control codes could set the title, fill the clipboard or hide lines.
"""

import logging
import os
import re
import sys
from typing import TextIO

import typer

from saguaro.errors import SaguaroError
from saguaro.json_types import JsonObject
from saguaro.results import Stats

_CONTROL = re.compile(
    "["
    "\x00-\x08\x0b-\x1f\x7f"  # C0 and DEL, but for tab and line feed
    "\x80-\x9f"  # C1, where one character stands for ESC and another
    "\u202a-\u202e\u2066-\u2069"  # these reorder the text around them
    "]"
)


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


def is_terminal(stream: TextIO) -> bool:
    # While Rich shows a progress bar it stands in for the stream, and may deny being a terminal.
    return getattr(stream, "rich_proxied_file", stream).isatty()


def fit_for(stream: TextIO, text: str) -> str:
    """A terminal gets control codes spelt out, as JSON spells them. A pipe or a file gets the exact text."""
    if not is_terminal(stream):
        return text
    return _CONTROL.sub(lambda code: f"\\u{ord(code[0]):04x}", text.replace("\r\n", "\n"))


class LogFormatter(logging.Formatter):
    """For standard error. A message may quote a user's file or a model's."""

    def format(self, record: logging.LogRecord) -> str:
        return fit_for(sys.stderr, super().format(record))
