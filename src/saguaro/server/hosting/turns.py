"""Lets the workers compute in turn. Each uses all cores, and two at once would spin while waiting for their threads."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from saguaro.ops import _native


class Turns:
    """File locks, which the system releases if their holder dies."""

    def __init__(self, folder: Path) -> None:
        self._next, self._now = (os.open(folder / name, os.O_CREAT | os.O_RDWR, 0o600) for name in ("next", "now"))

    @contextmanager
    def take(self) -> Iterator[None]:
        # Whoever waits holds the first lock, so the one that has just had its turn cannot jump ahead.
        fcntl.flock(self._next, fcntl.LOCK_EX)
        try:
            fcntl.flock(self._now, fcntl.LOCK_EX)
        finally:
            fcntl.flock(self._next, fcntl.LOCK_UN)
        try:
            yield
        finally:
            if self._is_awaited():
                _native.rest()
            fcntl.flock(self._now, fcntl.LOCK_UN)

    def _is_awaited(self) -> bool:
        try:
            fcntl.flock(self._next, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(self._next, fcntl.LOCK_UN)
        return False
