"""The decoding loop. It is the same in every mode: plain decoding is a round with empty proposals."""

import time

from saguaro.engine.pacing import Pacer
from saguaro.engine.record import Observer, Round, SequenceRound
from saguaro.engine.scheduler import Scheduler
from saguaro.engine.sequence import Sequence
from saguaro.engine.verifier import Verdict, Verifier, Work
from saguaro.speculation.messages import Ask, Open, Proposal
from saguaro.speculation.speculator import Speculator


class Engine:
    def __init__(
        self, scheduler: Scheduler, verifier: Verifier, speculator: Speculator, pacer: Pacer | None = None
    ) -> None:
        self.scheduler = scheduler
        self.speculator = speculator
        self._pacer = pacer or Pacer()
        self.observers: list[Observer] = [self._pacer]
        self.verifier = verifier
        self._speculating: set[Sequence] = set()  # those that the speculator holds

    @property
    def is_busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, sequence: Sequence) -> None:
        self.scheduler.waiting.append(sequence)

    def abort(self, sequence: Sequence) -> None:
        if sequence.finish_reason is None:
            sequence.finish("abort")
            self._retire(sequence)

    def step(self) -> list[Sequence]:
        """Runs one round, and returns the sequences that took part."""
        start_s = time.perf_counter()
        plan = self.scheduler.schedule()
        self._brief_speculator()
        asked = [sequence for sequence in plan.rooms if sequence in self._speculating]
        asks = [Ask(s.number, s.tokens[s.reported :], plan.rooms[s]) for s in asked]
        pace = self._pacer.pace(len(plan.rooms))
        asked_s = time.perf_counter()
        proposals = dict(zip(asked, self.speculator.propose(asks, pace), strict=True))
        proposed_s = time.perf_counter()

        works = [Work(s, len(s.tokens), proposals.get(s, Proposal())) for s in plan.rooms]
        works += [Work(s, s.computed + size, Proposal()) for s, size in plan.chunks.items()]
        verdicts = self.verifier.verify(works) if works else []
        verified_s = time.perf_counter()
        for work, verdict in zip(works, verdicts, strict=True):
            self._commit(work, verdict, proposed_s - asked_s if work.sequence in proposals else 0.0)

        outcomes = list(map(_outcome, works[: len(plan.rooms)], verdicts))
        times = (start_s, asked_s, proposed_s, verified_s, time.perf_counter())
        round = Round(*times, sum(plan.chunks.values()), outcomes, self.speculator.take_steps(), len(plan.preempted))
        for observer in self.observers:
            observer.observe(round)
        return [work.sequence for work in works]

    def _brief_speculator(self) -> None:
        """Has it hold just the running sequences that are to be drafted for."""
        wanted = self._pacer.speculating(self.scheduler.running)
        for sequence in self._speculating.difference(wanted):
            self._forget(sequence)
        for one in wanted:
            if one not in self._speculating:
                output = one.tokens[len(one.prompt) : one.reported]
                self.speculator.open(Open(one.number, one.prompt, output, one.state.rules, one.lookahead, one.adaptive))
                self._speculating.add(one)

    def _commit(self, work: Work, verdict: Verdict, waited_s: float) -> None:
        sequence, proposal = work.sequence, work.proposal
        is_round = len(sequence.tokens) > len(sequence.prompt)
        sequence.reported = len(sequence.tokens)
        sequence.score_prompt(verdict.prompt_scored)
        kept = sequence.commit(verdict.tokens, verdict.scored) if verdict.tokens else 0
        # Rolling back is only this: rows past the last kept token are written again later.
        sequence.computed = work.end + max(0, kept - 1)
        sequence.table.publish(sequence.tokens, sequence.computed)
        sequence.table.shrink(len(sequence.tokens))
        if is_round and kept:
            stats = sequence.stats
            stats.rounds += 1
            stats.decoded_tokens += kept
            # What lies past the end of the sequence counts as neither drafted nor accepted.
            accepted = len(verdict.tokens) - 1
            stats.drafted_tokens += len(proposal.tokens) if kept > accepted else kept
            stats.accepted_tokens += min(accepted, kept)
            stats.cache_hits += proposal.hit is True
            stats.cache_misses += proposal.hit is False
            stats.draft_wait_s += waited_s
        if sequence.finish_reason:
            self._retire(sequence)

    def _retire(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        self._forget(sequence)

    def _forget(self, sequence: Sequence) -> None:
        if sequence in self._speculating:
            self._speculating.remove(sequence)
            self.speculator.close(sequence.number)


def _outcome(work: Work, verdict: Verdict) -> SequenceRound:
    proposal = work.proposal
    accepted = len(verdict.tokens) - 1
    return SequenceRound(work.sequence.number, len(proposal.tokens), accepted, proposal.hit, proposal.from_backup)
