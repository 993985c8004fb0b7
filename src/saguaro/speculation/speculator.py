"""The engine's view of speculation. Which implementation it is given is what the mode means."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from saguaro.speculation.messages import Ask, DraftStep, Open, Pace, Proposal


class Status(NamedTuple):
    state: str  # none, ready or restarting
    held_pages: int  # of the draft's KV


class Speculator(Protocol):
    def open(self, message: Open) -> None: ...

    def close(self, sequence: int) -> None: ...

    def propose(self, asks: Sequence[Ask], pace: Pace) -> list[Proposal]:
        """One proposal for each ask. Called before every target pass, even with no asks."""

    def take_steps(self) -> list[DraftStep]:
        """What it has done since the last call."""

    def status(self) -> Status:
        """Asking also moves a restart along, so an idle engine should ask now and then."""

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

    def status(self) -> Status:
        return Status("none", 0)

    def shutdown(self) -> None:
        pass
