"""The target's hidden states that have reached the speculator for one sequence, and that it has yet to use."""

import numpy as np

from saguaro.arrays import Floats
from saguaro.models.aux_states import Halves, from_halves

# No more are asked for while this many lie unread.
MAX_UNREAD = 2048


class ReceivedStates:
    """They are those of the consecutive positions from `start` up to `end`."""

    def __init__(self, start: int, width: int) -> None:
        self.start = start
        self.pages: list[int] = []  # the sequence's in the target's cache, for a drafter that reads that
        self._rows: Halves = np.empty((0, width), np.uint16)

    @property
    def end(self) -> int:
        return self.start + len(self._rows)

    @property
    def wants_more(self) -> bool:
        return len(self._rows) < MAX_UNREAD

    def extend(self, start: int, data: bytes) -> None:
        """Appends states that start where its own end, and ignores any others. The next reply says which it lacks."""
        if start == self.end:
            rows = np.frombuffer(data, np.uint16).reshape(-1, self._rows.shape[1])
            self._rows = np.concatenate([self._rows, rows])

    def between(self, start: int, end: int) -> Floats:
        assert self.start <= start <= end <= self.end
        return from_halves(self._rows[start - self.start : end - self.start])

    def drop_before(self, position: int) -> None:
        count = max(0, min(position, self.end) - self.start)
        self.start += count
        self._rows = self._rows[count:]
