"""The speculation cache: for each likely outcome of a verification, the proposal that would come next.

An *outcome* is the last node that the target accepts, and the bonus token after it. The cache has no storage of its
own. Each entry is a branch of the forest (drafters/forest.py), whose first node is the bonus token and whose parent is
the last accepted node. The nodes below it are the next proposal, as far as that has been drafted.
"""

import numpy as np

from saguaro.arrays import Ints
from saguaro.drafters.forest import Forest
from saguaro.speculation.planners.planner import Plan


class SpeculationCache:
    """The arguments `last_accepted`, `bonus` and `starts` have an entry for each sequence of the forest."""

    def __init__(self, forest: Forest) -> None:
        self._forest = forest

    def add(self, plan: Plan) -> None:
        """Starts an empty branch for each planned outcome."""
        self._forest.start_branches(plan.nodes, plan.tokens, plan.weights)

    def look_up(self, last_accepted: Ints, bonus: Ints) -> Ints:
        """For each sequence, the first node of its outcome's branch on a hit, and -1 on a miss.

        A sequence that has no outcome in this round is given as -1, and so finds nothing.
        """
        nodes = self._forest.nodes
        entries = np.flatnonzero(nodes.is_cached & (nodes.level == 0))
        owners = nodes.owner[entries]
        hits = entries[(nodes.parent[entries] == last_accepted[owners]) & (nodes.token[entries] == bonus[owners])]
        starts = np.full(len(self._forest.sequences), -1)
        starts[nodes.owner[hits]] = hits
        return starts

    def free_other_branches(self, starts: Ints) -> None:
        """Frees the KV slots of the outcomes that did not come true, since finishing the others may need them.

        A sequence whose start is -1 keeps all its branches. The nodes themselves stay until `Forest.adopt`.
        """
        nodes = self._forest.nodes
        true_branch = starts[nodes.owner]
        nodes.slot[nodes.is_cached & (true_branch >= 0) & (nodes.branch != true_branch)] = -1
