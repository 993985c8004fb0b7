"""Decides whether a pool touches more memory or evicts something idle, from what the machine can spare by now."""

from collections.abc import Callable

# Gives the share of its full size that a pool can afford at this moment. From 1 on, that is all of it.
Affordable = Callable[[], float]

# Asking the system takes a while, so it is asked only about this many times while a pool grows to its full size.
_PARTS = 256


def everything() -> float:
    return 1.0


class Allowance:
    """For one memory of `total` pages or states."""

    def __init__(self, total: int, affordable: Affordable) -> None:
        self._total = total
        self._affordable = affordable
        self._allowed = 0.0
        self._uses_left = 0  # of the last answer

    def request_one_more(self, opened: int) -> bool:
        """Says whether a memory with that many parts in use may open another. Now and then it asks the system."""
        if not self._uses_left:
            self._allowed = self._total * self._affordable()
            self._uses_left = 1 + self._total // _PARTS
        self._uses_left -= 1
        return opened < self._allowed
