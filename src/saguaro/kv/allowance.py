"""Decides whether a pool touches more memory or evicts something idle, from what the machine can spare by now."""

from collections.abc import Callable

# Gives the share of its full size that a pool can afford at this moment. From 1 on, that is all of it.
Affordable = Callable[[], float]

# Asking the system takes a while, so an answer stands for one such part of the whole.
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
        """Whether there is room for one more than these."""
        if not self._uses_left:
            self._allowed, self._uses_left = self._total * self._affordable(), 1 + self._total // _PARTS
        self._uses_left -= 1
        return opened < self._allowed
