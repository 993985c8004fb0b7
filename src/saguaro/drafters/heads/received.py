"""The target's hidden states that have reached the speculator for one sequence, and that it has yet to use."""

from saguaro.kv.batch import OwnArray
from saguaro.ops.state_arrays import StateArrays, StateBytes

# No more are asked for while this many lie unread.
MAX_UNREAD = 2048


class ReceivedStates:
    """They are those of the consecutive positions from `start` up to `end`."""

    def __init__(self, arrays: StateArrays, start: int, width: int) -> None:
        self.start = start
        self.pages: list[int] = []  # the sequence's in the target's cache, for a drafter that reads that
        self._arrays = arrays
        self._rows = arrays.from_bytes(b"", width)

    @property
    def end(self) -> int:
        return self.start + len(self._rows)

    @property
    def wants_more(self) -> bool:
        return len(self._rows) < MAX_UNREAD

    def extend(self, start: int, data: StateBytes) -> None:
        """Appends states that start where its own end, and ignores any others. The next reply says which it lacks."""
        if start == self.end:
            rows = self._arrays.from_bytes(data, self._rows.shape[1])
            self._rows = self._arrays.join([self._rows, rows]) if len(self._rows) else rows

    def between(self, start: int, end: int) -> OwnArray:
        """As halves."""
        assert self.start <= start <= end <= self.end
        return self._rows[start - self.start : end - self.start]

    def drop_before(self, position: int) -> None:
        count = max(0, min(position, self.end) - self.start)
        self.start += count
        self._rows = self._rows[count:]
