"""The engine's view of speculation. Which implementation it is given is what the mode means."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from saguaro.drafters.proposal import Proposal
from saguaro.speculation.messages import Ask, DraftParams, Open, Report, States
from saguaro.theory.search import Freedom


class Status(NamedTuple):
    state: str  # none, ready or restarting
    held_pages: int  # of the draft's KV


class Speculator(Protocol):
    freedom: Freedom

    def open(self, message: Open) -> None: ...

    def close(self, sequence: int) -> None: ...

    def wanted_states(self) -> Mapping[int, int]:
        """By sequence, the first position whose hidden state its drafter lacks. Empty unless that has taps."""

    def give_states(self, states: Sequence[States]) -> None:
        """Comes after a pass, and before the asks that follow from it."""

    def announce(self, asks: Iterable[Ask], params: DraftParams, other_rows: int) -> None:
        """Hears the coming asks early, so that it can answer them while the engine commits the round.

        Each of these sequences will be asked about or closed. Its room may then turn out smaller.
        """

    def propose(self, asks: Sequence[Ask], params: DraftParams, other_rows: int = 0) -> list[Proposal]:
        """One proposal for each ask. Called before every target pass, even with no asks.

        `other_rows` are those of the pass beside the proposals' nodes.
        """

    def take_report(self) -> Report:
        """What it has done since the last call."""

    def poll(self) -> Status:
        """Asking also moves a restart along, so an idle engine should ask now and then."""

    def shutdown(self) -> None: ...


class NoSpeculator:
    """Plain decoding."""

    freedom = Freedom("ar")

    def open(self, message: Open) -> None:
        pass

    def close(self, sequence: int) -> None:
        pass

    def wanted_states(self) -> Mapping[int, int]:
        return {}

    def give_states(self, states: Sequence[States]) -> None:
        pass

    def announce(self, asks: Iterable[Ask], params: DraftParams, other_rows: int) -> None:
        pass

    def propose(self, asks: Sequence[Ask], params: DraftParams, other_rows: int = 0) -> list[Proposal]:
        return [Proposal() for _ in asks]

    def take_report(self) -> Report:
        return Report()

    def poll(self) -> Status:
        return Status("none", 0)

    def shutdown(self) -> None:
        pass
