"""The decoding loop: Algorithm 1 of the paper, from the verifier's side. `Engine.step` runs one *round*.

In a round the speculator gives each sequence a *proposal*, a chain or a tree of drafted tokens. The target verifies all
proposals in one pass. Each sequence then gains the path that was accepted, and a *bonus token* after it. Those tokens
are the round's *outcome*, and go to the speculator with the request for the next proposal.

The loop is the same in every mode, since plain decoding is a round with empty proposals. In SSD the requests go through
transport/ to `run_round` in speculation/ahead.py.
"""

import time
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import nullcontext

from saguaro.engine.briefing import due_openings
from saguaro.engine.scheduler import Schedule, Scheduler
from saguaro.engine.sequence import Sequence
from saguaro.engine.state_feed import due_states
from saguaro.engine.verifier import ScheduledSequence, Verifier, VerifyResult
from saguaro.policy.policy import Policy
from saguaro.rounds import Observer, Round, SequenceRound
from saguaro.speculation.config import DraftParams
from saguaro.speculation.messages import DraftRequest
from saguaro.speculation.proposal import Proposal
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

        # Schedule: who runs, and how many tokens each proposal may have.
        schedule = self._schedule()
        if self.scheduler.running and schedule.is_empty:
            self._wait_for_any_mask()
            return []

        # Send the last outcomes, and get the proposals.
        self._sync_speculator()
        asked = [sequence for sequence in schedule.token_budgets if sequence in self._speculating]
        requests = [_draft_request(sequence, schedule.token_budgets[sequence]) for sequence in asked]
        prefill_rows = sum(schedule.chunks.values())
        params = self._policy.draft_params()
        asked_s = time.perf_counter()
        proposals = self.speculator.propose(requests, params, len(schedule.token_budgets) + prefill_rows)
        proposed_s = time.perf_counter()

        # Verify. In SSD the speculator drafts ahead meanwhile.
        batch = _batch(schedule, dict(zip(asked, proposals, strict=True)))
        is_draft_idle = not requests or prefill_rows >= _LONG_READ_ROWS
        cores = self.verifier.runner.backend.spare_cores() if is_draft_idle else nullcontext(False)
        with cores as had_spare_cores:
            results = self.verifier.verify(batch) if batch else []
        verified_s = time.perf_counter()

        # Commit. The speculator gets the outcomes first, so that it can answer in the meantime.
        report = self.speculator.take_report()
        self._announce_outcomes(schedule, batch, results, params)
        self._commit_all(batch, results, dict.fromkeys(asked, proposed_s - asked_s))

        decoded = list(map(_record_of, batch[: len(schedule.token_budgets)], results))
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
            accuracy=report.accuracy,
            budget=self.speculator.search_space.budget or params.budget,
            had_spare_cores=had_spare_cores,
        )
        for observer in self.observers:
            observer.observe(round)
        return [scheduled.sequence for scheduled in batch]

    def _schedule(self) -> Schedule:
        running = self.scheduler.running
        self._policy.decide(running, self.speculator.search_space)
        nodes = {sequence: self._policy.max_nodes(sequence) for sequence in self._policy.speculating(running)}
        return self.scheduler.schedule(nodes, self._wait_for_mask)

    def _wait_for_mask(self, sequence: Sequence) -> bool:
        """Gives a sequence's grammar a short while to say which tokens may come next. Says whether that is known."""
        if sequence.guide is None:
            return True
        sequence.client.grammar_thread.is_alone = all(
            other.client is sequence.client for other in self.scheduler.running
        )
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
        self, schedule: Schedule, batch: list[ScheduledSequence], results: list[VerifyResult], params: DraftParams
    ) -> None:
        kept_states = self.verifier.runner.kept_states
        if kept_states:  # the drafter is a head, which reads the target's hidden states
            self.speculator.give_states(due_states(kept_states, self.speculator.wanted_states(), batch, results))
        # When rows or pages are short, the next round's token budgets cannot be known before it is scheduled.
        if not schedule.is_crowded:
            self.speculator.announce(self._coming_requests(batch, results), params, len(batch))

    def _coming_requests(self, batch: list[ScheduledSequence], results: list[VerifyResult]) -> Iterator[DraftRequest]:
        """The next round's requests, assuming that it is not crowded and that no stop string ends a sequence first."""
        for scheduled, result in zip(batch, results, strict=True):
            sequence, tokens = scheduled.sequence, result.tokens
            depth = sequence.depth_left(len(tokens))
            # It ends at its greatest length, at a token that could not be drawn, or at an end token.
            ends = depth < 0 or -1 in tokens or not sequence.sampler.end_ids.isdisjoint(tokens)
            if tokens and not ends and sequence in self._speculating:
                token_budget = sequence.tree_config.useful_nodes(self._policy.max_nodes(sequence), depth)
                yield DraftRequest(sequence.number, tokens, token_budget, depth)

    def _commit_all(
        self, batch: list[ScheduledSequence], results: list[VerifyResult], waits_s: dict[Sequence, float]
    ) -> None:
        """Gives each sequence its tokens, and its page table the KV of the accepted path."""
        paths = []
        for scheduled, result in zip(batch, results, strict=True):
            kept = self._commit(scheduled, result, waits_s.get(scheduled.sequence, 0.0))
            paths.append((scheduled.sequence.table, _slots_to_keep(scheduled, result, kept)))
        self.verifier.runner.commit(paths)
        for scheduled in batch:
            sequence = scheduled.sequence
            self.scheduler.publish(sequence)
            sequence.table.shrink(len(sequence.tokens))
            if sequence.finish_reason:
                self._retire(sequence)

    def _commit(self, scheduled: ScheduledSequence, result: VerifyResult, waited_s: float) -> int:
        """Returns how many tokens the sequence kept."""
        sequence, proposal = scheduled.sequence, scheduled.proposal
        had_output = len(sequence.tokens) > len(sequence.prompt)
        sequence.reported = len(sequence.tokens)
        sequence.score_prompt(result.prompt_scored)
        kept = sequence.commit(result.tokens, result.scored) if result.tokens else 0
        # The first token comes from reading the prompt, which does not count as a round.
        if had_output and kept:
            stats = sequence.stats
            stats.rounds += 1
            stats.decoded_tokens += kept
            # What lies past the end of the sequence counts as neither drafted nor accepted.
            accepted = len(result.tokens) - 1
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


def _draft_request(sequence: Sequence, token_budget: int) -> DraftRequest:
    outcome = sequence.tokens[sequence.reported :]
    return DraftRequest(sequence.number, outcome, token_budget, sequence.depth_left())


def _batch(schedule: Schedule, proposals: dict[Sequence, Proposal]) -> list[ScheduledSequence]:
    """What the target's pass runs: first the sequences that are decoding, then the chunks of prompts."""
    batch = [
        ScheduledSequence(sequence, len(sequence.tokens), proposals.get(sequence, Proposal()))
        for sequence in schedule.token_budgets
    ]
    batch += [
        ScheduledSequence(sequence, sequence.table.length + size, Proposal())
        for sequence, size in schedule.chunks.items()
    ]
    return batch


def _slots_to_keep(scheduled: ScheduledSequence, result: VerifyResult, kept: int) -> list[int]:
    """The KV slots in which a sequence's verified tokens and accepted nodes ran in this pass."""
    table = scheduled.sequence.table
    verified = range(table.length, scheduled.end)
    # The proposal's nodes ran in the slots after those. The last token that is kept runs in the next round.
    accepted = [scheduled.end + node for node in result.path[: max(0, kept - 1)]]
    return [table.slot(index) for index in (*verified, *accepted)]


def _record_of(scheduled: ScheduledSequence, result: VerifyResult) -> SequenceRound:
    proposal = scheduled.proposal
    return SequenceRound(
        sequence=scheduled.sequence.number,
        drafted=len(proposal.tokens),
        accepted=len(result.path),
        hit=proposal.hit,
        from_backup=proposal.from_backup,
        depth=max(proposal.depths(), default=0),
    )
