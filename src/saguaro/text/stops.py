"""Where a text ends, before the model itself ends it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol


class Cut(NamedTuple):
    length: int  # of the text that is kept
    stop: str | None  # the stop string that was found


class Ending(Protocol):
    """Watches a text that only grows."""

    settled: int  # the length of the text that it will not take back

    def find(self, text: str, last: bool) -> Cut | None: ...


class StopStrings:
    def __init__(self, stops: Sequence[str], keep_stop: bool = False) -> None:
        self._stops = stops
        self._keep_stop = keep_stop
        self._earliest_starts = [0] * len(stops)  # for each stop, the first place at which it may still start
        self.settled = 0

    def find(self, text: str, last: bool = False) -> Cut | None:
        return self.find_within(text, range(len(text)))

    def find_within(self, text: str, part: range) -> Cut | None:
        """Looks in a part of the text. Each place is ruled out once for each stop, so the work is linear."""
        found = []
        for index, stop in enumerate(self._stops):
            earliest = max(part.start, self._earliest_starts[index])
            if (start := text.find(stop, earliest, part.stop)) >= 0:
                found.append((start, len(stop), stop))
            # A stop that is still unfinished starts less than its own length before the end.
            near_end = max(earliest, part.stop + 1 - len(stop))
            self._earliest_starts[index] = _partial_match(stop, text, near_end, part.stop)
        self.settled = min(self._earliest_starts, default=part.stop)
        if not found:
            return None
        start, size, stop = min(found)
        return Cut(start + size if self._keep_stop else start, stop)


def _partial_match(stop: str, text: str, start: int, end: int) -> int:
    """The first place from which the text up to `end` is the beginning of the stop, or `end` if there is none."""
    while (start := text.find(stop[0], start, end)) >= 0:
        if stop.startswith(text[start:end]):
            return start
        start += 1
    return end
