"""The engine's view of speculation. Which implementation it is given is what the mode means."""

from collections.abc import Sequence
from typing import Protocol

from saguaro.speculation.messages import Ask, DraftStep, Open, Pace, Proposal


class Speculator(Protocol):
    def open(self, message: Open) -> None: ...

    def close(self, sequence: int) -> None: ...

    def propose(self, asks: Sequence[Ask], pace: Pace) -> list[Proposal]:
        """One proposal for each ask. Called before every target pass, even with no asks."""

    def take_steps(self) -> list[DraftStep]:
        """What it has done since the last call."""

    def shutdown(self) -> None: ...


class NoSpeculator:
    """Plain decoding."""

    def open(self, message: Open) -> None:
        pass

    def close(self, sequence: int) -> None:
        pass

    def propose(self, asks: Sequence[Ask], pace: Pace) -> list[Proposal]:
        return [Proposal() for _ in asks]

    def take_steps(self) -> list[DraftStep]:
        return []

    def shutdown(self) -> None:
        pass
