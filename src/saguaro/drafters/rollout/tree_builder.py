"""Grows branches from rollouts (drafters/rollout/drafter.py), so that the host waits for a GPU once in a round.

A rollout is a beam search that runs on the device. Its *beam width* is the nodes that a branch expands in a step.
It cannot stop when a further step is no longer worth its time, so its depth and width are settled before it starts.
"""

import time
from typing import Protocol, runtime_checkable

import numpy as np

from saguaro.arrays import Flags, Ints
from saguaro.sampling.coupling import Candidates
from saguaro.speculation.config import DraftParams
from saguaro.speculation.drafter import NodeDrafter
from saguaro.speculation.messages import DraftStep
from saguaro.speculation.tree_builder import Limits, TreeBuilder
from saguaro.speculation.trees import DraftTrees
from saguaro.theory.trees import acceptance_with_siblings

# Where a tree's size is free, it gets the beam width that makes a step at most this much slower.
_BEAM_SLOWDOWN = 1.25
# Between two looks at a device that is drafting ahead.
_POLL_S = 1e-4


@runtime_checkable
class RollsOut(Protocol):
    """What this builder needs of a drafter. `RolloutDrafter` has the meanings, but importing that takes torch."""

    def roll_out(self, trees: DraftTrees, starts: Ints, steps: int, beam_width: int) -> list[int]: ...
    def is_running(self) -> bool: ...
    def read(self) -> None: ...
    def steps_below(self, trees: DraftTrees, nodes: Ints) -> Ints: ...
    def find_slots(self, trees: DraftTrees, children: Ints) -> None: ...


class RolloutTreeBuilder(TreeBuilder):
    """While any sequence has a grammar, it goes step by step: the host must see a token to know what may follow."""

    def __init__(self, trees: DraftTrees, drafter: RollsOut, plans: bool) -> None:
        """With `plans`, the leaves of a proposal run too, since outcomes are planned from their candidates."""
        super().__init__(trees)
        self._drafter = drafter
        self._leaf_steps = int(plans)
        self._untimed: list[tuple[str, int]] = []  # the kind and the rows of each step that is under way
        self._launched_s = 0.0

    def start_round(self, params: DraftParams, other_rows: int) -> None:
        super().start_round(params, other_rows)
        # Nobody may ever look at a rollout that the outcome has overtaken, so its end is unknown.
        self._untimed.clear()

    def score(self, drafter: NodeDrafter, nodes: Ints) -> None:
        """A leaf that the beam left out is unlikely, so no step is spent on the outcomes after it."""
        trees = self._trees
        is_beside_beam = self._is_beside_beam(nodes)
        if is_beside_beam.any():
            blank = Candidates.none(int(is_beside_beam.sum()), trees.num_candidates)
            trees.note_candidates(nodes[is_beside_beam], blank, np.zeros_like(blank.scores))
        if not is_beside_beam.all():
            super().score(drafter, nodes[~is_beside_beam])

    def grow_ahead(self, drafter: NodeDrafter, seconds: float, rows: int, max_rows: int) -> bool:
        if self._has_grammars:
            return super().grow_ahead(drafter, seconds, rows, max_rows)
        nodes = self._trees.nodes
        starts = np.flatnonzero(nodes.is_cached & (nodes.candidate_row < 0) & (nodes.level == 0))
        waiting = starts[self._drafter.steps_below(self._trees, starts) < 0]
        if len(waiting):
            likeliest_first = waiting[(-nodes.weight[waiting]).argsort()]
            if self._launch_ahead(likeliest_first, seconds, max_rows):
                return True
        if self._drafter.is_running():
            time.sleep(_POLL_S)
            return True
        self._read()
        is_rolled = self._drafter.steps_below(self._trees, np.arange(len(self._trees))) >= 0
        frontier = self._frontier(nodes.is_cached & is_rolled, self.limits)
        if len(frontier):
            self._expand(drafter, frontier, "ahead", time.perf_counter())
        return bool(len(frontier))

    def finish(self, drafter: NodeDrafter, growing: Ints, starts: Ints, limits: Limits, force_first_step: bool) -> None:
        if self._has_grammars:
            super().finish(drafter, growing, starts, limits, force_first_step)
            return
        nodes = self._trees.nodes
        is_new = (nodes.candidate_row[growing] < 0) & (self._drafter.steps_below(self._trees, growing) < 0)
        fresh = growing[is_new & (limits.depth[nodes.seq_index[growing]] > 0)]
        if len(fresh):
            beam_width = self._beam_width(fresh, limits)
            # A level yields a token for each sequence whose target comes that far.
            price = self.prices.step(len(fresh) * beam_width) / len(fresh)
            depth = self._depth(fresh, limits, beam_width, price)
            if force_first_step:
                depth = max(1, depth)
            # One launch takes only as many branches as fit into a pass.
            while depth and len(fresh) and self._launch("draft", fresh, depth, beam_width):
                fresh = fresh[self._drafter.steps_below(self._trees, fresh) < 0]
        is_rolled = self._drafter.steps_below(self._trees, growing) >= 0
        if (is_rolled & (nodes.candidate_row[growing] < 0)).any():
            self._read()
        rolled = growing[is_rolled]
        while True:
            frontier = self._frontier(self._in_branches(rolled), limits)
            if not len(frontier):
                break
            self._expand(drafter, frontier, "draft", time.perf_counter())

    def _launch_ahead(self, starts: Ints, seconds: float, max_rows: int) -> bool:
        """Launches a rollout for the first of these branches, and says whether it did.

        Where the depth is free, the rollout is sized to end before the outcome is due.
        """
        limits, prices = self.limits, self.prices
        is_fixed = bool(limits.fixed_depth[self._trees.nodes.seq_index[starts]].any())
        if not is_fixed and self._untimed:
            return False
        starts = starts[: max_rows if is_fixed else prices.rows_within(seconds / 2, max_rows)]
        if not len(starts):
            return False
        beam_width = self._beam_width(starts, limits)
        depth = self._depth(starts, limits, beam_width, prices.row(self._other_rows))
        step_s = prices.step_s(len(starts) * beam_width)
        if not is_fixed and step_s * (depth + self._leaf_steps) > seconds:
            depth = int(seconds / step_s) - self._leaf_steps
        return depth > 0 and self._launch("ahead", starts, depth, beam_width)

    def _beam_width(self, starts: Ints, limits: Limits) -> int:
        seq_indices = self._trees.nodes.seq_index[starts]
        most = int(np.minimum(limits.children, limits.nodes)[seq_indices].max())
        if limits.fixed_size[seq_indices].any():
            return max(1, most)
        rows = self.prices.rows_within(_BEAM_SLOWDOWN * self.prices.step_s(len(starts)), most * len(starts))
        return max(1, rows // len(starts))

    def _depth(self, starts: Ints, limits: Limits, beam_width: int, price: float) -> int:
        """How many levels the target is expected to reach with a probability above the price."""
        seq_indices = self._trees.nodes.seq_index[starts]
        most = int(limits.depth[seq_indices].max())
        if limits.fixed_depth[seq_indices].any():
            return most
        onward = acceptance_with_siblings(self.prices.params.acceptance, beam_width, 1)
        return int((onward ** np.arange(1, most + 1) > price).sum())

    def _launch(self, kind: str, starts: Ints, depth: int, beam_width: int) -> bool:
        if not self._untimed:
            self._launched_s = time.perf_counter()
        rows = self._drafter.roll_out(self._trees, starts, depth - 1 + self._leaf_steps, beam_width)
        self._untimed += [(kind, count) for count in rows]
        return bool(rows)

    def _read(self) -> None:
        """Only the end of the last step can be seen, so the steps share the time evenly."""
        self._drafter.read()
        times = np.linspace(self._launched_s, time.perf_counter(), len(self._untimed) + 1).tolist()
        for index, (kind, rows) in enumerate(self._untimed):
            self.steps.append(DraftStep(kind, rows, times[index], times[index + 1]))
        self._untimed.clear()

    def _is_beside_beam(self, nodes: Ints) -> Flags:
        trees = self._trees
        is_in_rollout = self._drafter.steps_below(trees, trees.nodes.branch[nodes]) >= 0
        has_run = self._drafter.steps_below(trees, nodes) >= 0
        return is_in_rollout & ~has_run & ~trees.from_backup(nodes)

    def _frontier(self, among: Flags, limits: Limits) -> Ints:
        if not self._has_grammars:
            among = among & (self._drafter.steps_below(self._trees, np.arange(len(among))) >= self._leaf_steps)
        return super()._frontier(among, limits)

    def _expand(self, drafter: NodeDrafter, frontier: Ints, kind: str, start_s: float) -> None:
        first = len(self._trees)
        super()._expand(drafter, frontier, kind, start_s)
        if kind != "backup":
            self._drafter.find_slots(self._trees, np.arange(first, len(self._trees)))

    def _note_step(self, drafter: NodeDrafter, nodes: Ints, kind: str, start_s: float) -> None:
        """Taking the candidates of a rollout runs no model, and `_read` has recorded that rollout's steps."""
        if kind == "backup" or (self._drafter.steps_below(self._trees, nodes) < 0).any():
            super()._note_step(drafter, nodes, kind, start_s)
