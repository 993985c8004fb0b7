"""A stage's results as JSON Lines. Each row is written at once, so a stage that is killed keeps what it had."""

import json
import math
import time
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

VERSION = 1

Row = dict[str, Any]


class Results:
    """Every row has a version, a stage and a status: ok, failed or skipped. The last two come with a reason."""

    def __init__(self, path: Path, stage: str, limit_s: float = math.inf) -> None:
        self._path = path
        self._stage = stage
        self._deadline_s = time.monotonic() + limit_s
        self._longest_part_s = 0.0

    def write(self, status: str = "ok", **fields: Any) -> None:
        row = {"version": VERSION, "stage": self._stage, "status": status}
        row |= {name: _rounded(value) for name, value in fields.items()}
        with self._path.open("a") as file:
            print(json.dumps(row), file=file)

    def record(self, rows: Callable[[], Iterable[Row]], **labels: Any) -> None:
        """Runs one part of a stage, and writes its rows under these labels. A failure ends only this part."""
        start_s = time.monotonic()
        if start_s + self._longest_part_s > self._deadline_s:
            self.write("skipped", **labels, reason="the stage's time is nearly over; run it alone, or add minutes")
            return
        try:
            for row in rows():
                self.write(**labels | row)
        except Exception as error:
            traceback.print_exc()
            self.write("failed", **labels, reason=f"{type(error).__name__}: {error}")
        self._longest_part_s = max(self._longest_part_s, time.monotonic() - start_s)


def skipped(reason: str) -> Row:
    return {"status": "skipped", "reason": reason}


def read_rows(path: Path) -> list[Row]:
    if not path.exists():
        return []
    return [json.loads(line) for line in path.read_text().splitlines()]


def _rounded(value: Any) -> Any:
    """To four significant digits. JSON has no NaN or infinity, so those become null."""
    if not isinstance(value, float):
        return value
    return float(f"{value:.4g}") if math.isfinite(value) else None
