"""The decoding loop: Algorithm 1 of the paper, from the verifier's side. `Engine.step` runs one *round*.

In a round the speculator gives each sequence a *proposal*, a chain or a tree of drafted tokens. The target verifies all
proposals in one pass. Each sequence then gains the path that was accepted, and a *bonus token* after it. Those tokens
are the round's *outcome*, and go to the speculator with the *ask* for the next proposal.

The loop is the same in every mode, since plain decoding is a round with empty proposals. In SSD the asks travel through
speculation/remote.py and worker.py to speculation/ahead.py.
"""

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
from saguaro.speculation.messages import Ask, DraftParams
from saguaro.speculation.speculator import Speculator

# The draft reads this much of a prompt far sooner than the target does, and then has nothing to do.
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
        self._speculating: set[Sequence] = set()  # the sequences that are open in the speculator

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

        # Schedule: who runs, and how much room each proposal has.
        schedule = self._schedule()
        if self.scheduler.running and schedule.is_empty:
            self._wait_for_any_mask()
            return []

        # Ask: send the last outcomes, and get the proposals.
        self._sync_speculator()
        asked = [sequence for sequence in schedule.rooms if sequence in self._speculating]
        asks = [_ask(sequence, schedule.rooms[sequence]) for sequence in asked]
        prefill_rows = sum(schedule.chunks.values())
        params = self._policy.draft_params()
        asked_s = time.perf_counter()
        proposals = self.speculator.propose(asks, params, len(schedule.rooms) + prefill_rows)
        proposed_s = time.perf_counter()

        # Verify. In SSD the speculator drafts ahead meanwhile.
        works = _works(schedule, dict(zip(asked, proposals, strict=True)))
        is_draft_idle = not asks or prefill_rows >= _LONG_READ_ROWS
        cores = self.verifier.runner.backend.spare_cores() if is_draft_idle else nullcontext(False)
        with cores as had_spare_cores:
            verdicts = self.verifier.verify(works) if works else []
        verified_s = time.perf_counter()

        # Commit. The speculator gets the outcomes first, so that it can answer in the meantime.
        report = self.speculator.take_report()
        self._announce_outcomes(schedule, works, verdicts, params)
        self._commit_all(works, verdicts, dict.fromkeys(asked, proposed_s - asked_s))

        decoded = list(map(_record_of, works[: len(schedule.rooms)], verdicts))
        round = Round(
            start_s=start_s,
            asked_s=asked_s,
            proposed_s=proposed_s,
            verified_s=verified_s,
            end_s=time.perf_counter(),
            prefill_rows=prefill_rows,
            sequences=decoded,
            draft_steps=report.steps,
            preempted=len(schedule.preempted),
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

    def _schedule(self) -> Schedule:
        running = self.scheduler.running
        self._policy.decide(running, self.speculator.freedom)
        nodes = {sequence: self._policy.most_nodes(sequence) for sequence in self._policy.speculating(running)}
        return self.scheduler.schedule(nodes, self._wait_for_mask)

    def _wait_for_mask(self, sequence: Sequence) -> bool:
        """Gives a sequence's grammar a short while to say which tokens may come next. Says whether that is known."""
        if sequence.guide is None:
            return True
        sequence.owner.lane.is_alone = all(other.owner is sequence.owner for other in self.scheduler.running)
        return sequence.guide.wait_for_mask()

    def _wait_for_any_mask(self) -> None:
        """For a round in which every sequence is waiting for its grammar."""
        guides = [sequence.guide for sequence in self.scheduler.running if sequence.guide is not None]
        wait([guide.coming for guide in guides], _LONGEST_IDLE_S, FIRST_COMPLETED)

    def _sync_speculator(self) -> None:
        """Opens and closes sequences in the speculator, so that it holds those that the policy wants drafts for."""
        wanted = self._policy.speculating(self.scheduler.running)
        for sequence in self._speculating.difference(wanted):
            self._stop_speculating(sequence)
        unopened = [sequence for sequence in wanted if sequence not in self._speculating]
        for sequence, message in due_openings(unopened):
            self.speculator.open(message)
            self._speculating.add(sequence)

    def _announce_outcomes(
        self, schedule: Schedule, works: list[Work], verdicts: list[Verdict], params: DraftParams
    ) -> None:
        kept_states = self.verifier.runner.kept_states
        if kept_states:  # the drafter is a head, which reads the target's hidden states
            self.speculator.give_states(due_states(kept_states, self.speculator.wanted_states(), works, verdicts))
        # When rows or pages are short, the next round's rooms cannot be known before it is scheduled.
        if not schedule.is_crowded:
            self.speculator.announce(self._coming_asks(works, verdicts), params, len(works))

    def _coming_asks(self, works: list[Work], verdicts: list[Verdict]) -> Iterator[Ask]:
        """The next round's asks, assuming that it is not crowded and that no stop string ends a sequence first."""
        for work, verdict in zip(works, verdicts, strict=True):
            sequence, tokens = work.sequence, verdict.tokens
            depth = sequence.depth_left(len(tokens))
            # It ends at its greatest length, at a token that could not be drawn, or at an end token.
            ends = depth < 0 or -1 in tokens or not sequence.sampler.end_ids.isdisjoint(tokens)
            if tokens and not ends and sequence in self._speculating:
                room = sequence.shape.useful_nodes(self._policy.most_nodes(sequence), depth)
                yield Ask(sequence.number, tokens, room, depth)

    def _commit_all(self, works: list[Work], verdicts: list[Verdict], waits_s: dict[Sequence, float]) -> None:
        """Gives each sequence its tokens, and its page table the KV of the accepted path."""
        paths = []
        for work, verdict in zip(works, verdicts, strict=True):
            kept = self._commit(work, verdict, waits_s.get(work.sequence, 0.0))
            paths.append((work.sequence.table, _slots_to_keep(work, verdict, kept)))
        self.verifier.runner.commit(paths)
        for work in works:
            sequence = work.sequence
            sequence.table.publish(sequence.tokens)
            sequence.table.shrink(len(sequence.tokens))
            if sequence.finish_reason:
                self._retire(sequence)

    def _commit(self, work: Work, verdict: Verdict, waited_s: float) -> int:
        """Returns how many tokens the sequence kept."""
        sequence, proposal = work.sequence, work.proposal
        had_output = len(sequence.tokens) > len(sequence.prompt)
        sequence.reported = len(sequence.tokens)
        sequence.score_prompt(verdict.prompt_scored)
        kept = sequence.commit(verdict.tokens, verdict.scored) if verdict.tokens else 0
        # The first token comes from reading the prompt, which does not count as a round.
        if had_output and kept:
            stats = sequence.stats
            stats.rounds += 1
            stats.decoded_tokens += kept
            # What lies past the end of the sequence counts as neither drafted nor accepted.
            accepted = len(verdict.tokens) - 1
            stats.drafted_tokens += len(proposal.tokens) if kept > accepted else kept
            stats.accepted_tokens += min(accepted, kept)
            if proposal.hit:
                stats.cache_hits += 1
            elif proposal.hit is not None:
                stats.cache_misses += 1
            stats.draft_wait_s += waited_s
        return kept

    def _retire(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        self._stop_speculating(sequence)

    def _stop_speculating(self, sequence: Sequence) -> None:
        if sequence in self._speculating:
            self._speculating.remove(sequence)
            self.speculator.close(sequence.number)


def _ask(sequence: Sequence, room: int) -> Ask:
    outcome = sequence.tokens[sequence.reported :]
    return Ask(sequence.number, outcome, room, sequence.depth_left())


def _works(schedule: Schedule, proposals: dict[Sequence, Proposal]) -> list[Work]:
    """What the target's pass runs: first the sequences that are decoding, then the chunks of prompts."""
    works = [Work(sequence, len(sequence.tokens), proposals.get(sequence, Proposal())) for sequence in schedule.rooms]
    works += [Work(sequence, sequence.table.length + size, Proposal()) for sequence, size in schedule.chunks.items()]
    return works


def _slots_to_keep(work: Work, verdict: Verdict, kept: int) -> list[int]:
    """The KV slots in which a sequence's verified tokens and accepted nodes ran in this pass."""
    table = work.sequence.table
    verified = range(table.length, work.end)
    # The proposal's nodes ran in the slots after those. The last token that is kept runs in the next round.
    accepted = [work.end + place for place in verdict.path[: max(0, kept - 1)]]
    return [table.slot(index) for index in (*verified, *accepted)]


def _record_of(work: Work, verdict: Verdict) -> SequenceRound:
    proposal = work.proposal
    return SequenceRound(
        sequence=work.sequence.number,
        drafted=len(proposal.tokens),
        accepted=len(verdict.path),
        hit=proposal.hit,
        from_backup=proposal.from_backup,
        depth=max(proposal.depths(), default=0),
    )
