"""The speculation cache: for each likely outcome of a verification, the proposal that would come next.

An *outcome* is the last node that the target accepts, and the bonus token after it. The cache has no storage of its
own. Each entry is a branch of a draft tree (trees.py), whose first node is the bonus token and whose parent is
the last accepted node. The nodes below it are the next proposal, as far as that has been drafted.
"""

import numpy as np

from saguaro.arrays import Ints
from saguaro.speculation.planners.planner import PredictedOutcomes
from saguaro.speculation.trees import DraftTrees


class SpeculationCache:
    """The arguments `last_accepted`, `bonus` and `starts` have an entry for each sequence."""

    def __init__(self, trees: DraftTrees) -> None:
        self._trees = trees

    def add(self, plan: PredictedOutcomes) -> None:
        """Starts an empty branch for each planned outcome."""
        self._trees.start_branches(plan.nodes, plan.tokens, plan.weights)

    def look_up(self, last_accepted: Ints, bonus: Ints) -> Ints:
        """For each sequence, the first node of its outcome's branch on a hit, and -1 on a miss.

        A sequence that has no outcome in this round is given as -1, and so finds nothing.
        """
        nodes = self._trees.nodes
        entries = np.flatnonzero(nodes.is_cached & (nodes.level == 0))
        seq_indices = nodes.seq_index[entries]
        hits = entries[
            (nodes.parent[entries] == last_accepted[seq_indices]) & (nodes.token[entries] == bonus[seq_indices])
        ]
        starts = np.full(len(self._trees.sequences), -1)
        starts[nodes.seq_index[hits]] = hits
        return starts

    def free_other_branches(self, starts: Ints) -> None:
        """Frees the KV slots of the outcomes that did not come true, since finishing the others may need them.

        A sequence whose start is -1 keeps all its branches. The nodes themselves stay until `DraftTrees.adopt`.
        """
        nodes = self._trees.nodes
        true_branch = starts[nodes.seq_index]
        nodes.slot[nodes.is_cached & (true_branch >= 0) & (nodes.branch != true_branch)] = -1
