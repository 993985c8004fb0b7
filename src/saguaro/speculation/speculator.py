"""The engine's view of speculation. The modes differ only in which implementation the engine is given.

- `ar` has `NoSpeculator`, whose proposals are empty.
- `sd` has `InlineSpeculator` (inline.py), which drafts in the engine's thread.
- `ssd` has `RemoteSpeculator` (transport/remote.py), which calls an `AheadSpeculator` (ahead.py) elsewhere.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from saguaro.speculation.config import DraftParams, SearchSpace
from saguaro.speculation.messages import DraftRequest, Open, Report, States
from saguaro.speculation.proposal import Proposal


class Status(NamedTuple):
    state: str  # none, ready or restarting
    held_pages: int  # of the draft's KV


class Speculator(Protocol):
    search_space: SearchSpace  # which settings the engine's policy may choose for it

    def open(self, message: Open) -> None:
        """Starts drafting for a sequence."""

    def close(self, sequence: int) -> None:
        """Forgets a sequence, and frees its pages."""

    def wanted_states(self) -> Mapping[int, int]:
        """By sequence, the first position whose hidden state its drafter lacks. Only a head wants any."""

    def give_states(self, states: Sequence[States]) -> None:
        """Hands over the target's hidden states. It is called after a pass, before the requests that follow."""

    def announce(self, requests: Iterable[DraftRequest], params: DraftParams, other_rows: int) -> None:
        """Passes on the coming requests early, so that it can answer them while the engine commits the round.

        Each of these sequences will be asked about or closed. Its token budget may then turn out smaller.
        """

    def propose(self, requests: Sequence[DraftRequest], params: DraftParams, other_rows: int = 0) -> list[Proposal]:
        """Returns a proposal for each request. It is called before every target pass, even with no requests.

        `other_rows` is how many rows that pass has beside the proposals' nodes.
        """

    def take_report(self) -> Report:
        """What it has done since the last call."""

    def poll(self) -> Status:
        """Notices a failure, moves a restart along, and returns the status. An idle engine calls it now and then."""

    def shutdown(self) -> None: ...


class NoSpeculator:
    """Plain decoding."""

    search_space = SearchSpace("ar")

    def open(self, message: Open) -> None:
        pass

    def close(self, sequence: int) -> None:
        pass

    def wanted_states(self) -> Mapping[int, int]:
        return {}

    def give_states(self, states: Sequence[States]) -> None:
        pass

    def announce(self, requests: Iterable[DraftRequest], params: DraftParams, other_rows: int) -> None:
        pass

    def propose(self, requests: Sequence[DraftRequest], params: DraftParams, other_rows: int = 0) -> list[Proposal]:
        return [Proposal() for _ in requests]

    def take_report(self) -> Report:
        return Report()

    def poll(self) -> Status:
        return Status("none", 0)

    def shutdown(self) -> None:
        pass
