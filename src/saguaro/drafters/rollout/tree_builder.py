"""Grows branches from rollouts (drafters/rollout/drafter.py), so that the host waits for a GPU once in a round.

A rollout is a beam search that runs on the device. Its *beam width* is the nodes that a branch expands in a step.
It cannot stop when a further step is no longer worth its time, so its depth and width are settled before it starts.
"""

import time
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from saguaro.arrays import Doubles, Flags, Ints, lineage
from saguaro.drafters.rollout.slots import Beams
from saguaro.speculation.config import DraftParams
from saguaro.speculation.drafter import NodeDrafter
from saguaro.speculation.messages import DraftStep
from saguaro.speculation.tree_builder import Limits, TreeBuilder
from saguaro.speculation.trees import DraftTrees
from saguaro.theory.trees import tree_tokens

# Between two looks at a device that is drafting ahead.
_POLL_S = 1e-4


@runtime_checkable
class RollsOut(Protocol):
    """What this builder needs of a drafter. `RolloutDrafter` has the meanings, but importing that takes torch."""

    def roll_out(self, trees: DraftTrees, starts: Ints, steps: int, beam_width: int) -> list[int]: ...
    def is_running(self) -> bool: ...
    def read(self) -> None: ...
    def has_rolled(self, trees: DraftTrees, starts: Ints) -> Flags: ...
    def take(self, trees: DraftTrees, starts: Ints) -> Beams: ...


class Shapes(NamedTuple):
    """Those that a rollout may have."""

    depths: Ints
    widths: Ints
    profits: Doubles  # [depths, widths]: the tokens that a branch should yield, less the price of its proposal's rows

    def best(self, values: Doubles) -> tuple[int, int]:
        """The depth and the width with the highest value."""
        row, column = divmod(int(values.argmax()), len(self.widths))
        return int(self.depths[row]), int(self.widths[column])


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

    def has_fixed_depth(self, starts: Ints) -> Flags:
        return super().has_fixed_depth(starts) | self._drafter.has_rolled(self._trees, starts)

    def score(self, drafter: NodeDrafter, nodes: Ints) -> None:
        """The drafter takes all the steps in one call, and waits only for the last. They share its time evenly."""
        steps, start_s = drafter.split_into_steps(self._trees, nodes), time.perf_counter()
        self._run_drafter(drafter, nodes, "plan")
        self._note_steps([("plan", len(step)) for step in steps], start_s)

    def grow_ahead(self, drafter: NodeDrafter, seconds: float, rows: int, max_rows: int) -> bool:
        """The rollouts stay with the drafter until the outcome says which branches are wanted."""
        if self._has_grammars:
            return super().grow_ahead(drafter, seconds, rows, max_rows)
        nodes = self._trees.nodes
        waiting = self._not_begun(np.flatnonzero(nodes.is_cached & (nodes.level == 0)))
        if len(waiting) and self._launch_ahead(waiting[(-nodes.weight[waiting]).argsort()], seconds, max_rows):
            return True
        if self._drafter.is_running():
            time.sleep(_POLL_S)
            return True
        self._read()
        return False

    def finish(self, drafter: NodeDrafter, growing: Ints, starts: Ints, limits: Limits, force_first_step: bool) -> None:
        if self._has_grammars:
            super().finish(drafter, growing, starts, limits, force_first_step)
            return
        nodes = self._trees.nodes
        growing = growing[(nodes.candidate_row[growing] < 0) & (limits.depth[nodes.seq_index[growing]] > 0)]
        fresh = self._not_begun(growing)
        if len(fresh):
            shapes = self._shapes(fresh, limits)
            values = self._profits_after_waiting(shapes, len(fresh))
            if force_first_step:
                values[shapes.depths == 0] = -np.inf
            depth, beam_width = shapes.best(values)
            # One launch takes only as many branches as fit into a pass.
            while depth and len(fresh) and self._launch("draft", fresh, depth, beam_width):
                fresh = self._not_begun(fresh)
        rolled = growing[self._drafter.has_rolled(self._trees, growing)]
        if len(rolled):
            self._read()
            self._graft(rolled, self._drafter.take(self._trees, rolled))

    def _not_begun(self, starts: Ints) -> Ints:
        return starts[(self._trees.nodes.candidate_row[starts] < 0) & ~self._drafter.has_rolled(self._trees, starts)]

    def _launch_ahead(self, starts: Ints, seconds: float, max_rows: int) -> bool:
        """Launches a rollout for the first of these branches, and says whether it did.

        Where the depth is free, it has to end before the outcome is due. So more branches mean smaller ones.
        """
        is_fixed = self.limits.fixed_depth[self._trees.nodes.seq_index[starts]].any()
        if self._untimed and not is_fixed:
            return False
        shapes = self._shapes(starts, self.limits)
        if is_fixed:
            depth, beam_width = shapes.best(shapes.profits)
            return self._launch("ahead", starts[: max(1, max_rows // beam_width)], depth, beam_width)
        rows = np.array([self.prices.rows_within(seconds / (depth + 1), max_rows) for depth in shapes.depths])
        branches = np.minimum(len(starts), rows[:, None] // shapes.widths)
        hit_probs = np.append(0, self._trees.nodes.weight[starts].cumsum())[branches]
        # A branch that is left out can still be drafted when its outcome has come.
        values = hit_probs * (shapes.profits - self._profits_after_waiting(shapes, 1).max())
        depth, beam_width = shapes.best(values)
        count = branches.flat[values.argmax()]
        return bool(values.max() > 0) and self._launch("ahead", starts[:count], depth, beam_width)

    def _shapes(self, starts: Ints, limits: Limits) -> Shapes:
        seq_indices = self._trees.nodes.seq_index[starts]
        deepest, largest = limits.depth[seq_indices].max(), limits.nodes[seq_indices].max()
        widest = min(largest, limits.children[seq_indices].max())
        depths = np.arange(deepest if limits.fixed_depth[seq_indices].any() else 0, deepest + 1)
        widths = np.arange(widest if limits.fixed_size[seq_indices].any() else 1, widest + 1)
        # A tree that is grown best first has levels of unequal size, so it fills about half of the beam that holds it.
        sizes = np.minimum(largest, depths[:, None] * (widths + 1) / 2)
        tokens = tree_tokens(self.prices.params.acceptance, sizes, depths[:, None])
        # Every sequence sends a proposal, and rows may be free only up to some number.
        batch = len(self._trees.sequences)
        row_prices = self.prices.rows(self._other_rows, (batch * sizes).astype(np.int64)) / batch
        return Shapes(depths, widths, tokens - row_prices)

    def _profits_after_waiting(self, shapes: Shapes, branches: int) -> Doubles:
        """Each branch also pays its share of the steps, since the verifier waits for them."""
        steps = np.where(shapes.depths > 0, shapes.depths + self._leaf_steps, 0)
        step_prices = np.array([self.prices.step(branches * width) for width in shapes.widths.tolist()])
        profits: Doubles = shapes.profits - steps[:, None] * step_prices / branches
        return profits

    def _launch(self, kind: str, starts: Ints, depth: int, beam_width: int) -> bool:
        if not self._untimed:
            self._launched_s = time.perf_counter()
        rows = self._drafter.roll_out(self._trees, starts, depth - 1 + self._leaf_steps, beam_width)
        self._untimed += [(kind, count) for count in rows]
        return bool(rows)

    def _read(self) -> None:
        """Only the end of the last step can be seen, so the steps share the time evenly."""
        self._drafter.read()
        self._note_steps(self._untimed, self._launched_s)
        self._untimed.clear()

    def _note_steps(self, steps: list[tuple[str, int]], start_s: float) -> None:
        step_s = (time.perf_counter() - start_s) / max(1, len(steps))
        for index, (kind, rows) in enumerate(steps):
            self.steps.append(DraftStep(kind, rows, start_s + index * step_s, start_s + (index + 1) * step_s))

    def _graft(self, starts: Ints, beams: Beams) -> None:
        """Makes a node of each row that has run below these starts, all at once.

        A plan could predict no outcome after a node that has not run, so the last level gets children only in SD.
        """
        trees, first = self._trees, len(self._trees)
        seq_indices = trees.nodes.seq_index[starts][beams.branches]
        token_probs = self.calibration.token_probs(beams.candidates, self.sampled[seq_indices], from_backup=False)
        path_probs = _path_probs(beams, token_probs, self.limits.children[seq_indices])
        below = slice(len(starts), None)
        as_nodes = np.concatenate([starts, first + np.arange(len(beams.slots) - len(starts))])
        # Each node is added as a child of its start, and then moved down to its place.
        trees.add_children(starts[beams.branches[below]], beams.tokens[below], path_probs[below])
        trees.note_candidates(as_nodes, beams.candidates, token_probs)
        nodes = trees.nodes
        nodes.parent[first:] = as_nodes[beams.parents[below]]
        nodes.source_row[first:] = nodes.candidate_row[nodes.parent[first:]]
        nodes.level[first:] = beams.levels[below]
        nodes.depth[first:] += beams.levels[below] - 1
        nodes.slot[first:] = beams.slots[below]
        is_leaf = (beams.levels == beams.levels[-1]) & (path_probs > 0)
        if not self._leaf_steps and is_leaf.any():
            self._add_children(as_nodes[is_leaf], beams.candidates.tokens[is_leaf], token_probs[is_leaf])


def _path_probs(beams: Beams, token_probs: np.ndarray, children: Ints) -> Doubles:
    """It is 0, so that the node is never sent, from a token on that is not among its parent's first `children`."""
    is_own = beams.candidates.tokens[beams.parents] == beams.tokens[:, None]
    is_own &= np.arange(is_own.shape[1]) < children[:, None]
    own_probs = np.where(beams.levels > 0, (token_probs[beams.parents] * is_own).sum(1, np.float64), 1.0)
    paths = lineage(beams.parents, np.arange(len(own_probs)), int(beams.levels[-1]) + 1)
    path_probs: Doubles = own_probs[paths].prod(1)
    return path_probs
