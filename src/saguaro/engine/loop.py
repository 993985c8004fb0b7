"""The decoding loop. It is the same in every mode: plain decoding is a round with empty proposals."""

import time
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import nullcontext

from saguaro.drafters.proposal import Proposal
from saguaro.engine.briefing import due_openings
from saguaro.engine.policy import Policy
from saguaro.engine.record import Observer, Round, SequenceRound
from saguaro.engine.scheduler import Schedule, Scheduler
from saguaro.engine.sequence import Sequence
from saguaro.engine.state_feed import due_states
from saguaro.engine.verifier import Verdict, Verifier, Work
from saguaro.speculation.messages import Ask
from saguaro.speculation.speculator import Speculator

# A pass that reads this much of a prompt takes far longer than the draft needs for the same.
_LONG_READ_ROWS = 16
# With nothing to do but wait for grammars, a step returns after this long, so that new requests can come in.
_LONGEST_IDLE_S = 0.01


class Engine:
    def __init__(
        self, scheduler: Scheduler, verifier: Verifier, speculator: Speculator, policy: Policy | None = None
    ) -> None:
        self.scheduler = scheduler
        self.speculator = speculator
        self._policy = policy or Policy()
        self.observers: list[Observer] = [self._policy, scheduler.pass_size]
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
        plan = self._plan()
        if self.scheduler.running and not (plan.rooms or plan.chunks or plan.preempted):
            guides = [sequence.guide for sequence in self.scheduler.running if sequence.guide is not None]
            wait([guide.coming for guide in guides], _LONGEST_IDLE_S, FIRST_COMPLETED)
            return []
        self._brief_speculator()
        asked = [sequence for sequence in plan.rooms if sequence in self._speculating]
        asks = [Ask(s.number, s.tokens[s.reported :], plan.rooms[s], s.depth_left()) for s in asked]
        prefill_rows = sum(plan.chunks.values())
        params = self._policy.draft_params()
        asked_s = time.perf_counter()
        proposals = dict(zip(asked, self.speculator.propose(asks, params, len(plan.rooms) + prefill_rows), strict=True))
        proposed_s = time.perf_counter()

        works = [Work(s, len(s.tokens), proposals.get(s, Proposal())) for s in plan.rooms]
        works += [Work(s, s.table.length + size, Proposal()) for s, size in plan.chunks.items()]
        # The draft has nothing to do, or little beside what the target has.
        is_draft_idle = not asks or prefill_rows >= _LONG_READ_ROWS
        with self.verifier.runner.backend.spare_cores() if is_draft_idle else nullcontext(False) as had_spare_cores:
            verdicts = self.verifier.verify(works) if works else []
        verified_s = time.perf_counter()
        report = self.speculator.take_report()
        if kept := self.verifier.runner.kept_states:
            self.speculator.give_states(due_states(kept, self.speculator.wanted_states(), works, verdicts))
        if not plan.is_crowded:
            self.speculator.announce(self._coming_asks(works, verdicts), params, len(works))
        self._commit_all(works, verdicts, {sequence: proposed_s - asked_s for sequence in asked})

        outcomes = list(map(_outcome, works[: len(plan.rooms)], verdicts))
        round = Round(
            *(start_s, asked_s, proposed_s, verified_s, time.perf_counter()),
            prefill_rows=prefill_rows,
            sequences=outcomes,
            draft_steps=report.steps,
            preempted=len(plan.preempted),
            tested=report.tested,
            right=report.right,
            right_when_late=report.right_when_late,
            right_when_redone=report.right_when_redone,
            budget=self.speculator.freedom.budget or params.budget,
            had_spare_cores=had_spare_cores,
        )
        for observer in self.observers:
            observer.observe(round)
        return [work.sequence for work in works]

    def _plan(self) -> Schedule:
        running = self.scheduler.running
        self._policy.decide(running, self.speculator.freedom)
        nodes = {sequence: self._policy.most_nodes(sequence) for sequence in self._policy.speculating(running)}
        return self.scheduler.schedule(nodes, self._can_choose)

    def _can_choose(self, sequence: Sequence) -> bool:
        """Whether it is known which tokens may come next. A grammar gets a short while to say."""
        if sequence.guide is None:
            return True
        sequence.owner.lane.is_alone = all(other.owner is sequence.owner for other in self.scheduler.running)
        return sequence.guide.wait_for_mask()

    def _coming_asks(self, works: list[Work], verdicts: list[Verdict]) -> Iterator[Ask]:
        """Those of the next round, if it is not crowded and no stop string ends a sequence first."""
        for (sequence, _, _), (tokens, *_) in zip(works, verdicts, strict=True):
            depth = sequence.depth_left(len(tokens))
            ends = depth < 0 or -1 in tokens or not sequence.sampler.end_ids.isdisjoint(tokens)
            if tokens and not ends and sequence in self._speculating:
                room = sequence.shape.useful_nodes(self._policy.most_nodes(sequence), depth)
                yield Ask(sequence.number, tokens, room, depth)

    def _brief_speculator(self) -> None:
        """Has it hold just the running sequences that are to be drafted for."""
        wanted = self._policy.speculating(self.scheduler.running)
        for sequence in self._speculating.difference(wanted):
            self._forget(sequence)
        for sequence, message in due_openings([one for one in wanted if one not in self._speculating]):
            self.speculator.open(message)
            self._speculating.add(sequence)

    def _commit_all(self, works: list[Work], verdicts: list[Verdict], waits_s: dict[Sequence, float]) -> None:
        """Gives each sequence its tokens, and its cache the KV of the accepted path."""
        paths = []
        for work, verdict in zip(works, verdicts, strict=True):
            kept, table = self._commit(work, verdict, waits_s.get(work.sequence, 0.0)), work.sequence.table
            # The verified tokens ran in their places, and the nodes in the slots after them.
            # The last token that is kept runs in the next round.
            accepted = [work.end + place for place in verdict.path[: max(0, kept - 1)]]
            paths.append((table, [table.slot(index) for index in (*range(table.length, work.end), *accepted)]))
        self.verifier.runner.commit(paths)
        for sequence, _, _ in works:
            sequence.table.publish(sequence.tokens)
            sequence.table.shrink(len(sequence.tokens))
            if sequence.finish_reason:
                self._retire(sequence)

    def _commit(self, work: Work, verdict: Verdict, waited_s: float) -> int:
        """Returns how many tokens the sequence kept."""
        sequence, proposal = work.sequence, work.proposal
        is_round = len(sequence.tokens) > len(sequence.prompt)
        sequence.reported = len(sequence.tokens)
        sequence.score_prompt(verdict.prompt_scored)
        kept = sequence.commit(verdict.tokens, verdict.scored) if verdict.tokens else 0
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
        return kept

    def _retire(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        self._forget(sequence)

    def _forget(self, sequence: Sequence) -> None:
        if sequence in self._speculating:
            self._speculating.remove(sequence)
            self.speculator.close(sequence.number)


def _outcome(work: Work, verdict: Verdict) -> SequenceRound:
    proposal, number = work.proposal, work.sequence.number
    depth = max(proposal.depths(), default=0)
    return SequenceRound(number, len(proposal.tokens), len(verdict.path), proposal.hit, proposal.from_backup, depth)
