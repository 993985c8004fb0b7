"""Speculative decoding: the draft and the target take turns on the same hardware.

It takes the same steps as ahead.py, but nothing is ever cached. So every proposal is drafted from scratch.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from saguaro.policy.search import SearchSpace
from saguaro.speculation.messages import DraftParams, DraftRequest, Open, Report, States
from saguaro.speculation.proposal import Proposal
from saguaro.speculation.proposer import CHUNK, Proposer
from saguaro.speculation.speculator import Status


class InlineSpeculator:
    def __init__(self, proposer: Proposer, prefill_tokens: int) -> None:
        self._proposer = proposer
        self._prefill_tokens = prefill_tokens  # in a round: as many as the target reads, so that the draft keeps up
        self.search_space = SearchSpace("sd", trees=proposer.grows_trees)

    def open(self, message: Open) -> None:
        self._proposer.open(message)

    def close(self, sequence: int) -> None:
        self._proposer.close(sequence)

    def wanted_states(self) -> Mapping[int, int]:
        return self._proposer.wanted_states()

    def give_states(self, states: Sequence[States]) -> None:
        self._proposer.give_states(states)

    def announce(self, requests: Iterable[DraftRequest], params: DraftParams, other_rows: int) -> None:
        pass

    def propose(self, requests: Sequence[DraftRequest], params: DraftParams, other_rows: int = 0) -> list[Proposal]:
        proposer = self._proposer
        # A sequence that is decoding has a few tokens unread at most, and its first step takes those.
        proposer.catch_up(self._prefill_tokens, leave=CHUNK // 2)
        if not requests:
            return []
        outcomes = proposer.look_up(requests, params, other_rows)
        ready = outcomes.starts[proposer.is_ready()[outcomes.seq_indices]]
        proposer.builder.finish(proposer.primary, ready, outcomes.starts, outcomes.limits, force_first_step=True)
        answer = proposer.answer(outcomes, hits=[None] * len(requests), from_backup=np.zeros(len(requests), np.bool_))
        proposer.adopt(answer)
        return answer.proposals

    def take_report(self) -> Report:
        return self._proposer.take_report()

    def poll(self) -> Status:
        return Status("ready", self._proposer.primary.held_pages())

    def shutdown(self) -> None:
        pass
