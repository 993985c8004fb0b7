"""Speculative decoding: the draft and the target take turns on the same hardware.

It takes the same steps as ahead.py, but nothing is ever cached. So every proposal is drafted from scratch.
"""

from collections.abc import Iterable, Mapping, Sequence

from saguaro.speculation.config import DraftParams, SearchSpace
from saguaro.speculation.drafter import PREFILL_CHUNK
from saguaro.speculation.messages import DraftRequest, Open, Report, States
from saguaro.speculation.proposal import Proposal
from saguaro.speculation.proposer import Proposer
from saguaro.speculation.speculator import Status


class InlineSpeculator:
    def __init__(self, proposer: Proposer, prefill_tokens: int) -> None:
        self.proposer = proposer
        self._prefill_tokens = prefill_tokens  # in a round: as many as the target reads, so that the draft keeps up
        self.search_space = SearchSpace("sd", trees=proposer.grows_trees)

    def propose(self, requests: Sequence[DraftRequest], params: DraftParams, other_rows: int = 0) -> list[Proposal]:
        proposer = self.proposer
        # A sequence that is decoding has a few tokens unread at most, and its first step takes those.
        proposer.catch_up(self._prefill_tokens, leave=PREFILL_CHUNK // 2)
        if not requests:
            return []
        outcomes = proposer.look_up(requests, params, other_rows)
        is_copied = proposer.copy(outcomes)
        proposer.finish(outcomes, ~is_copied, force_first_step=True)
        proposals = proposer.select(outcomes, from_backup=is_copied)
        proposer.adopt(proposals)
        return proposals.each

    def open(self, message: Open) -> None:
        self.proposer.open(message)

    def close(self, sequence: int) -> None:
        self.proposer.close(sequence)

    def wanted_states(self) -> Mapping[int, int]:
        return self.proposer.primary.wanted_states()

    def give_states(self, states: Sequence[States]) -> None:
        self.proposer.primary.give_states(states)

    def announce(self, requests: Iterable[DraftRequest], params: DraftParams, other_rows: int) -> None:
        pass

    def take_report(self) -> Report:
        return self.proposer.take_report()

    def poll(self) -> Status:
        return Status("ready", self.proposer.primary.held_pages())

    def shutdown(self) -> None:
        pass
