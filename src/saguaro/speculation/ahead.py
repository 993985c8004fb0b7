"""Speculative speculative decoding: Algorithm 1 of the paper, from the speculator's side.

While the target verifies a proposal, `plan` picks its likely outcomes and `work` drafts the next
proposal for each. `propose` then looks the real outcome up, and falls back on the backup. Nothing
here knows of threads or processes: the caller interrupts simply by not calling `work` again.
"""

import math
import time
from collections.abc import Sequence

import numpy as np

from saguaro.arrays import Flags, Ints
from saguaro.drafters.drafter import NodeDrafter
from saguaro.drafters.proposal import Proposal
from saguaro.speculation.messages import Ask, DraftParams, Open, Report, States
from saguaro.speculation.planners.planner import NodePlanner
from saguaro.speculation.proposer import CHUNK, Outcomes, Proposer
from saguaro.speculation.speculator import Status
from saguaro.theory.search import Freedom


class AheadSpeculator:
    def __init__(
        self,
        proposer: Proposer,
        planner: NodePlanner,
        fast_backup: NodeDrafter | None,
        freedom: Freedom,
        most_rows: int,
        prefill_tokens: int = CHUNK,
    ) -> None:
        self._proposer = proposer
        self._planner = planner
        self._fast_backup = fast_backup
        self.freedom = freedom
        self._most_rows = most_rows  # in a step
        self.prefill_tokens = prefill_tokens  # read between two looks at the channel
        self._params = DraftParams()
        self._unadopted: tuple[Outcomes, list[Proposal], Ints] | None = None
        self._outcome_due_s = math.inf

    def open(self, message: Open) -> None:
        # The target's first token is the outcome of an empty proposal, and is guessed like any other.
        self._adopt()
        self._proposer.open(message)

    def close(self, sequence: int) -> None:
        self._adopt()
        self._proposer.close(sequence)

    @property
    def primary(self) -> NodeDrafter:
        return self._proposer.primary

    def wanted_states(self) -> dict[int, int]:
        return self._proposer.wanted_states()

    def take_report(self) -> Report:
        return self._proposer.take_report()

    def poll(self) -> Status:
        return Status("ready", self._proposer.primary.held_pages())

    def shutdown(self) -> None:
        pass

    def propose(
        self, asks: Sequence[Ask], params: DraftParams, other_rows: int = 0, states: Sequence[States] = ()
    ) -> list[Proposal]:
        proposer = self._proposer
        self._adopt()
        while not self.freedom.interruptible and self._draft_ahead():
            pass
        self._params = params
        proposer.give_states(states)
        if not asks:
            return []
        outcomes = proposer.locate(asks, params, other_rows)
        planned = [proposer.forest.sequences[owner].is_planned for owner in outcomes.owners.tolist()]
        hits = [hit if was else None for hit, was in zip(outcomes.is_cached.tolist(), planned, strict=True)]
        proposals, sent = proposer.send(outcomes, hits, self._finish(outcomes))
        self._unadopted = outcomes, proposals, sent
        verify_s = proposer.grower.prices.verify_s(other_rows + len(sent))
        # About half of a round's overhead passes before the outcome is sent.
        self._outcome_due_s = time.perf_counter() + verify_s + params.overhead_s / 2 if verify_s else math.inf
        return proposals

    def plan(self) -> bool:
        """Fills the cache with empty branches, for each proposal that has none. Says whether there were any."""
        self._adopt()
        proposer, forest = self._proposer, self._proposer.forest
        if not self._budget or all(sequence.is_planned for sequence in forest.sequences):
            return False
        is_due = proposer.is_ready() & np.array([not sequence.is_planned for sequence in forest.sequences], np.bool_)
        if not is_due.any():
            return False
        proposed = forest.proposed()
        proposed = proposed[is_due[forest.nodes.owner[proposed]]]
        # The primary has not yet seen the position after a leaf, nor any in a backup's proposal.
        # A head sees a whole proposal again, if it drafted that on late states.
        from_backup = np.array([sequence.proposal.from_backup for sequence in forest.sequences])
        unseen = proposed[(forest.nodes.guess[proposed] < 0) | from_backup[forest.nodes.owner[proposed]]]
        if len(unseen):
            proposer.grower.score(proposer.primary, unseen)
        was_late = np.array([bool(sequence.late_choices) for sequence in forest.sequences]) & ~from_backup
        if was_late.any():
            proposer.grower.revise_chances(proposed[was_late[forest.nodes.owner[proposed]]])
        forest.start_branches(*self._planner.plan(forest, proposed, self._budget))
        for owner in np.flatnonzero(is_due).tolist():
            sequence = forest.sequences[owner]
            sequence.is_planned = True
            sequence.fan_outs = self._planner.fan_outs(sequence.shape.depth, self._budget)
        return True

    def catch_up(self) -> bool:
        """Reads one chunk of a prompt, if any is waiting."""
        self._adopt()
        return self._proposer.catch_up(self.prefill_tokens, leave=CHUNK)

    def work(self) -> bool:
        """Does one step of whatever is most useful, and says whether there was any."""
        return self.plan() or self._draft_ahead() or self.catch_up()

    @property
    def _budget(self) -> int:
        return self.freedom.budget or self._params.budget

    def _finish(self, outcomes: Outcomes) -> Flags:
        """Completes the branch of each outcome. Returns which of them fell to the fast backup."""
        proposer, grower, starts = self._proposer, self._proposer.grower, outcomes.starts
        # The fallback rule: the policy says whether the batch should wait for the draft.
        may_wait = "draft" in self.freedom.backups and (self._fast_backup is None or self._params.backup == "draft")
        is_primarys = np.ones(len(starts), np.bool_) if may_wait else outcomes.is_cached
        if not may_wait and "draft" in self.freedom.backups:
            is_primarys = is_primarys & outcomes.limits.fixed_depth[outcomes.owners]
        if proposer.primary.taps:
            proposer.forest.retry_empty_guesses(starts)
        if is_primarys.any():
            growing = starts[is_primarys & proposer.is_ready()[outcomes.owners]]
            # A block's one pass yields a whole proposal, which the price of a single step does not show.
            must = self._fast_backup is None or not self._budget or proposer.primary.drafts_blocks
            grower.finish(proposer.primary, growing, starts, outcomes.limits, must)
        if self._fast_backup is None:
            return np.zeros(len(starts), np.bool_)
        is_empty = proposer.forest.nodes.guess[starts] < 0
        grower.back_up(self._fast_backup, starts[is_empty], outcomes.limits)
        return is_empty

    def _adopt(self) -> None:
        """The bookkeeping that the last reply did not wait for."""
        if self._unadopted is not None:
            outcomes, proposals, sent = self._unadopted
            self._unadopted = None
            for owner, ask in zip(outcomes.owners.tolist(), outcomes.asks, strict=True):
                self._planner.observe(self._proposer.forest.sequences[owner], ask.verified)
            self._proposer.adopt(outcomes, proposals, sent)

    def _draft_ahead(self) -> bool:
        """A branch whose depth is free gets only steps that end before the outcome is due."""
        grower = self._proposer.grower
        rows = min(self._most_rows, self._budget * int((~grower.limits.fixed_depth).sum()))
        seconds = self._outcome_due_s - time.perf_counter()
        return grower.grow_ahead(self._proposer.primary, seconds, rows, self._most_rows)
