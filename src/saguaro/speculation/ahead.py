"""Speculative speculative decoding: Algorithm 1 of the paper, from the speculator's side.

The *outcome* of a verification is the path that the target accepted, and the bonus token after it.
While the target verifies a proposal, the speculator prepares for the likely outcomes:

1. `plan` has the planner choose up to B of them (the *budget*), and adds them to the *speculation cache*.
2. Each call of `work` is one draft step. It grows the next proposal of all those outcomes, a *branch* for each.

When the real outcome arrives, `propose` looks it up in the cache:

- On a *hit*, the *primary* drafter finishes that one branch, if it is not finished yet.
- On a *miss*, a *backup* drafts from scratch. The slow backup is the primary itself, and the whole batch waits for it.
  The fast backup, such as n-grams, takes no time and guesses worse.

Nothing here knows of threads or processes. The caller (worker.py) interrupts drafting by not calling `work` again.
"""

import math
import time
from collections.abc import Sequence

import numpy as np

from saguaro.arrays import Flags, Ints
from saguaro.policy.search import SearchSpace
from saguaro.speculation.drafter import NodeDrafter
from saguaro.speculation.messages import DraftParams, DraftRequest, Open, Report, States
from saguaro.speculation.planners.planner import NodePlanner
from saguaro.speculation.proposal import Proposal
from saguaro.speculation.proposer import CHUNK, Answer, Outcomes, Proposer
from saguaro.speculation.speculator import Status


class AheadSpeculator:
    def __init__(
        self,
        proposer: Proposer,
        planner: NodePlanner,
        fast_backup: NodeDrafter | None,
        search_space: SearchSpace,
        max_rows: int,
        prefill_tokens: int = CHUNK,
    ) -> None:
        self._proposer = proposer
        self._planner = planner
        self._fast_backup = fast_backup
        self.search_space = search_space
        self._max_rows = max_rows  # in one draft step
        self.prefill_tokens = prefill_tokens  # how many of a prompt it reads between two looks at the channel
        self._params = DraftParams()
        self._unadopted: Answer | None = None  # the last answer, until the forest has been brought up to date
        self._outcome_due_s = math.inf  # when the next outcome is expected, by time.perf_counter

    def propose(
        self, requests: Sequence[DraftRequest], params: DraftParams, other_rows: int = 0, states: Sequence[States] = ()
    ) -> list[Proposal]:
        """Takes each sequence's outcome, and returns its next proposal."""
        proposer = self._proposer
        self._adopt_last_answer()
        if not self.search_space.interruptible:
            # As in the paper, every cached branch is drafted in full before the outcome is looked at.
            while self._draft_ahead():
                pass
        self._params = params
        proposer.give_states(states)
        if not requests:
            return []

        outcomes = proposer.look_up(requests, params, other_rows)
        self._finish_with_primary(outcomes)
        from_fast_backup = self._draft_with_fast_backup(outcomes)
        answer = proposer.answer(outcomes, self._reported_hits(outcomes), from_fast_backup)

        self._unadopted = answer
        self._outcome_due_s = self._next_outcome_due_s(other_rows + len(answer.nodes))
        return answer.proposals

    def work(self) -> bool:
        """Does one step of whatever is most useful, and says whether there was any."""
        return self.plan() or self._draft_ahead() or self.catch_up()

    def plan(self) -> bool:
        """Caches the likely outcomes of each proposal that has none cached yet. Says whether there was one."""
        self._adopt_last_answer()
        proposer, trees = self._proposer, self._proposer.trees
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
        self._adopt_last_answer()
        return self._proposer.catch_up(self.prefill_tokens, leave=CHUNK)

    def open(self, message: Open) -> None:
        # The target's first token is the outcome of an empty proposal, and is guessed like any other.
        self._adopt_last_answer()
        self._proposer.open(message)

    def close(self, sequence: int) -> None:
        self._adopt_last_answer()
        self._proposer.close(sequence)

    @property
    def primary(self) -> NodeDrafter:
        return self._proposer.primary

    def wanted_states(self) -> dict[int, int]:
        return self._proposer.wanted_states()

    def take_report(self) -> Report:
        return self._proposer.take_report()

    def poll(self) -> Status:
        return Status("ready", self.primary.held_pages())

    def shutdown(self) -> None:
        pass

    @property
    def _budget(self) -> int:
        """The paper's B: how many outcomes to cache for each sequence. The user's setting goes before the policy's."""
        return self.search_space.budget or self._params.budget

    def _score_bonus_tokens(self, proposed: Ints) -> None:
        """Makes sure that the primary has ranked the tokens after each of these nodes, for the planner to pick from."""
        trees, builder = self._proposer.trees, self._proposer.builder
        seq_indices = trees.nodes.seq_index[proposed]
        # The primary has not yet seen the position after a leaf, nor any position in a fast backup's proposal.
        from_backup = np.array([sequence.proposal.from_backup for sequence in trees.sequences])
        unseen = proposed[(trees.nodes.candidate_row[proposed] < 0) | from_backup[seq_indices]]
        if len(unseen):
            builder.score(self.primary, unseen)
        # A head that drafted before the target's states came (drafters/heads/stepping.py) has just scored all its nodes anew.
        was_late = np.array([bool(sequence.late_choices) for sequence in trees.sequences]) & ~from_backup
        if was_late.any():
            builder.revise_path_probs(proposed[was_late[seq_indices]])

    def _draft_ahead(self) -> bool:
        """Runs one draft step for the cached branches, and says whether any had a node to expand."""
        builder = self._proposer.builder
        free_depth_sequences = int((~builder.limits.fixed_depth).sum())
        rows = min(self._max_rows, self._budget * free_depth_sequences)
        left_s = self._outcome_due_s - time.perf_counter()
        return builder.grow_ahead(self.primary, left_s, rows, self._max_rows)

    def _worth_waiting_for(self, outcomes: Outcomes) -> Flags:
        """The fallback rule: for which outcomes the verifier waits while the primary drafts."""
        if "draft" not in self.search_space.backups:
            # The user chose a fast backup. The primary finishes the hits, and leaves the misses to it.
            return outcomes.is_hit
        if self._fast_backup is None or self._params.backup == "draft":
            # The user or the policy chose the slow backup, so the primary also drafts for the misses.
            return np.ones(len(outcomes.requests), np.bool_)
        # The policy found that waiting does not pay. Even a hit goes out as it is, unless its depth is fixed.
        return outcomes.is_hit & outcomes.limits.fixed_depth[outcomes.seq_indices]

    def _finish_with_primary(self, outcomes: Outcomes) -> None:
        """Completes the branches of the hits, and of the misses too if the primary is the backup."""
        proposer, primary = self._proposer, self.primary
        if primary.aux_layers:
            proposer.trees.reopen_empty_branches(outcomes.starts)
        is_awaited = self._worth_waiting_for(outcomes)
        if not is_awaited.any():
            return
        growing = outcomes.starts[is_awaited & proposer.is_ready()[outcomes.seq_indices]]
        # The first step is taken whatever it costs if nothing else would draft. So is that of a block drafter,
        # whose one pass yields a whole proposal and is worth more than a single step seems to be.
        force_first_step = self._fast_backup is None or not self._budget or primary.drafts_blocks
        proposer.builder.finish(primary, growing, outcomes.starts, outcomes.limits, force_first_step)

    def _draft_with_fast_backup(self, outcomes: Outcomes) -> Flags:
        """Drafts for the outcomes that the primary has not begun, and returns which they are."""
        if self._fast_backup is None:
            return np.zeros(len(outcomes.requests), np.bool_)
        is_empty = self._proposer.trees.nodes.candidate_row[outcomes.starts] < 0
        self._proposer.builder.grow_chains(self._fast_backup, outcomes.starts[is_empty], outcomes.limits)
        return is_empty

    def _reported_hits(self, outcomes: Outcomes) -> list[bool | None]:
        """An outcome is neither a hit nor a miss if nothing had been cached for its sequence."""
        sequences = self._proposer.trees.sequences
        each = zip(outcomes.seq_indices.tolist(), outcomes.is_hit.tolist(), strict=True)
        return [is_hit if sequences[seq_index].is_planned else None for seq_index, is_hit in each]

    def _next_outcome_due_s(self, pass_rows: int) -> float:
        """There is no deadline until a verification has been timed."""
        verify_s = self._proposer.builder.prices.verify_s(pass_rows)
        if not verify_s:
            return math.inf
        # About half of a round's overhead passes before the outcome is sent.
        return time.perf_counter() + verify_s + self._params.overhead_s / 2

    def _adopt_last_answer(self) -> None:
        """Commits the last outcomes. `propose` leaves this to the next call, so that its reply goes out sooner."""
        answer = self._unadopted
        if answer is None:
            return
        self._unadopted = None
        for seq_index, request in zip(answer.outcomes.seq_indices.tolist(), answer.outcomes.requests, strict=True):
            self._planner.observe(self._proposer.trees.sequences[seq_index], request.verified)
        self._proposer.adopt(answer)
