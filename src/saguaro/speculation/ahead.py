"""Speculative speculative decoding, from the speculator's side. `run_round` is Algorithm 1 of the paper.

The *outcome* of a verification is the path that the target accepted, and the bonus token after it. While the target
verifies a proposal, the speculator predicts up to B outcomes (the *budget*), and drafts the next proposal for each into
the *speculation cache*. The real outcome is then a *hit* or a *miss*.

Nothing here knows of threads or processes. transport/worker.py calls it, and `Engine.step` is the verifier's side.
"""

import math
import time
from collections.abc import Callable, Sequence

import numpy as np

from saguaro.arrays import Flags, Ints
from saguaro.speculation.config import DraftParams, SearchSpace
from saguaro.speculation.drafter import PREFILL_CHUNK, NodeDrafter
from saguaro.speculation.fallback import waits_for_primary
from saguaro.speculation.messages import DraftRequest
from saguaro.speculation.planners.planner import NodePlanner
from saguaro.speculation.proposal import Proposal
from saguaro.speculation.proposer import Outcomes, Proposals, Proposer


class AheadSpeculator:
    def __init__(
        self,
        proposer: Proposer,
        planner: NodePlanner,
        fast_backup: NodeDrafter | None,
        search_space: SearchSpace,
        max_rows: int,
        prefill_tokens: int = PREFILL_CHUNK,
    ) -> None:
        self.proposer = proposer
        self._planner = planner
        self._fast_backup = fast_backup
        self.search_space = search_space
        self._max_rows = max_rows  # in one draft step
        self.prefill_tokens = prefill_tokens  # how many of a prompt it reads in one step
        self._params = DraftParams()
        self._outcome_due_s = math.inf  # when the next outcome is expected, by time.perf_counter

    def run_round(
        self,
        requests: Sequence[DraftRequest],
        params: DraftParams,
        other_rows: int,
        send: Callable[[list[Proposal]], None],
        is_interrupted: Callable[[], bool],
    ) -> None:
        """Answers the outcomes of one verification, and drafts ahead during the next."""
        self._params = params

        # Look up each outcome in the speculation cache.
        outcomes = self.proposer.look_up(requests, params, other_rows)

        # Where the text plainly repeats, copying it is as good as any draft. This is not in the paper.
        is_copied = self.proposer.copy(outcomes)

        # On a hit the next proposal is there, and the primary drafter finishes it if it is not finished yet.
        # On a miss a backup drafts it from scratch. The fallback rule says whether that is the primary or a fast one.
        is_awaited = waits_for_primary(outcomes.is_hit, outcomes.has_fixed_depth, self.search_space, params)
        self._draft_with_primary(outcomes, is_awaited & ~is_copied)
        from_backup = self._draft_with_fast_backup(outcomes) | is_copied

        # Send the proposals to the verifier. The rest happens while it verifies them.
        proposals = self.proposer.select(outcomes, from_backup)
        send(proposals.each)
        self._expect_outcome(other_rows + len(proposals.nodes))
        self._adopt(proposals)

        # Predict their outcomes. This is never interrupted, so hits do not depend on timing.
        self.plan()
        # Nor is one chunk of a new prompt, which is then read even beside a busy batch.
        self.catch_up()

        # Draft the next proposal for every predicted outcome, until the real one comes.
        self.draft_ahead(is_interrupted)

    def draft_ahead(self, is_interrupted: Callable[[], bool]) -> None:
        """Works a step at a time, until it is interrupted or nothing is left."""
        while not is_interrupted() and self.work():
            pass
        # The paper has no interruption. It finishes every cached branch before it looks at the outcome.
        while not self.search_space.interruptible and self._grow_cached_branches():
            pass

    def work(self) -> bool:
        """Does one step of whatever is most useful, and says whether there was any."""
        return self.plan() or self._grow_cached_branches() or self.catch_up()

    def plan(self) -> bool:
        """Caches the likely outcomes of each proposal that has none cached yet. Says whether there was one.

        A new sequence has an empty proposal, so the target's first token is predicted like any other outcome.
        """
        proposer, trees = self.proposer, self.proposer.trees
        if not self._budget or all(sequence.is_planned for sequence in trees.sequences):
            return False
        is_unplanned = np.array([not sequence.is_planned for sequence in trees.sequences], np.bool_)
        is_due = is_unplanned & proposer.is_ready()
        if not is_due.any():
            return False
        proposed = trees.proposed()
        proposed = proposed[is_due[trees.nodes.seq_index[proposed]]]
        self._score_bonus_tokens(proposed)
        proposer.cache.add(self._planner.plan(trees, proposed, self._budget))
        for seq_index in np.flatnonzero(is_due).tolist():
            sequence = trees.sequences[seq_index]
            sequence.is_planned = True
            sequence.fan_outs = self._planner.fan_outs(sequence.tree_config.depth, self._budget)
        return True

    def catch_up(self) -> bool:
        """Reads one chunk of a prompt, and says whether any was waiting."""
        return self.proposer.catch_up(self.prefill_tokens, leave=PREFILL_CHUNK)

    @property
    def _budget(self) -> int:
        """The paper's B: how many outcomes to cache for each sequence. The user's setting goes before the policy's."""
        return self.search_space.budget or self._params.budget

    def _draft_with_primary(self, outcomes: Outcomes, is_awaited: Flags) -> None:
        self.proposer.trees.reopen_empty_branches(outcomes.starts[outcomes.is_hit])
        if is_awaited.any():
            # The first step is taken whatever it costs if nothing else would draft.
            force_first_step = self._fast_backup is None or not self._budget
            self.proposer.finish(outcomes, is_awaited, force_first_step)

    def _draft_with_fast_backup(self, outcomes: Outcomes) -> Flags:
        """Drafts for the outcomes that the primary has not begun, and returns which they are."""
        if self._fast_backup is None:
            return np.zeros_like(outcomes.is_hit)
        is_empty: Flags = self.proposer.trees.nodes.candidate_row[outcomes.starts] < 0
        self.proposer.builder.grow_chains(self._fast_backup, outcomes.starts[is_empty], outcomes.limits)
        return is_empty

    def _expect_outcome(self, pass_rows: int) -> None:
        """There is no deadline until a verification has been timed."""
        verify_s = self.proposer.builder.prices.verify_s(pass_rows) or math.inf
        # About half of a round's overhead passes before the outcome is sent.
        self._outcome_due_s = time.perf_counter() + verify_s + self._params.overhead_s / 2

    def _adopt(self, proposals: Proposals) -> None:
        outcomes = proposals.outcomes
        for seq_index, verified in zip(outcomes.seq_indices.tolist(), outcomes.verified, strict=True):
            self._planner.observe(self.proposer.trees.sequences[seq_index], verified)
        self.proposer.adopt(proposals)

    def _score_bonus_tokens(self, proposed: Ints) -> None:
        """Makes sure that the primary has ranked the tokens after each of these nodes, for the planner to pick from."""
        trees, builder = self.proposer.trees, self.proposer.builder
        # The primary has not yet seen the position after a leaf, nor any position in a fast backup's proposal.
        from_backup = trees.from_backup(proposed)
        unseen = proposed[(trees.nodes.candidate_row[proposed] < 0) | from_backup]
        if len(unseen):
            builder.score(self.proposer.primary, unseen)
            builder.revise_path_probs(proposed[~from_backup])

    def _grow_cached_branches(self) -> bool:
        """Runs one draft step for the cached branches, and says whether any had a node to expand."""
        builder = self.proposer.builder
        free_depth_sequences = int((~builder.limits.fixed_depth).sum())
        rows = min(self._max_rows, self._budget * free_depth_sequences)
        left_s = self._outcome_due_s - time.perf_counter()
        return builder.grow_ahead(self.proposer.primary, left_s, rows, self._max_rows)
