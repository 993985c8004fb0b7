"""Progress of slow steps, on standard error."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

logger = logging.getLogger(__name__)

_LOG_EVERY_S = 5.0


@contextmanager
def progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances a bar. Without a terminal, it logs now and then instead."""
    # It may name a user's file, so neither Rich nor the terminal may find commands in it.
    description = "".join(one if one.isprintable() else f"\\u{ord(one):04x}" for one in description)
    if sys.stderr is not None and sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

        label = TextColumn("{task.description}", markup=False)
        columns = (label, BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
        with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(description, total=total)
            yield lambda amount: bar.advance(task, amount)
        return
    done, logged_at = 0, time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, logged_at
        done += amount
        if time.monotonic() - logged_at >= _LOG_EVERY_S:
            logger.info("%s: %d%%", description, min(100, 100 * done // total))
            logged_at = time.monotonic()

    logger.info("%s...", description)
    yield advance
