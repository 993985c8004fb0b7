"""Speculative decoding: the draft and the target take turns on the same hardware."""

from collections.abc import Sequence

from saguaro.drafters.drafter import Drafter
from saguaro.sampling.grammar import Grammars
from saguaro.speculation.messages import Ask, DraftStep, Open, Pace, Proposal
from saguaro.speculation.speculator import Status
from saguaro.speculation.workbench import CHUNK, Workbench


class InlineSpeculator:
    def __init__(self, drafter: Drafter, vocab: int, prefill_tokens: int, grammars: Grammars | None = None) -> None:
        self._bench = Workbench(drafter, vocab, grammars=grammars)
        self._prefill_tokens = prefill_tokens  # a round; as many as the target's, so that it keeps pace

    def open(self, message: Open) -> None:
        self._bench.open(message)

    def close(self, sequence: int) -> None:
        self._bench.close(sequence)

    def propose(self, asks: Sequence[Ask], pace: Pace) -> list[Proposal]:
        bench = self._bench
        bench.hear(asks, pace)
        # A sequence that is decoding has a few tokens unread at most, and its first step takes those.
        bench.catch_up(self._prefill_tokens, leave=CHUNK // 2)
        branches = [bench.branch_for(ask) for ask in asks]
        rooms = {b: ask.room for b, ask in zip(branches, asks, strict=True) if bench.is_ready(b.context)}
        bench.finish(bench.primary, rooms)
        return [bench.send(bench.primary, branch, ask) for branch, ask in zip(branches, asks, strict=True)]

    def take_steps(self) -> list[DraftStep]:
        return self._bench.take_steps()

    def status(self) -> Status:
        return Status("ready", self._bench.primary.held_pages())

    def shutdown(self) -> None:
        pass
