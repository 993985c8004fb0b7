"""Caches the likeliest outcomes of this very round, judged by the draft's own calibrated scores.

An outcome's probability is the chance that the accepted path ends at its node, times that of its bonus token.
"""

from collections.abc import Sequence

import numpy as np

from saguaro.arrays import Ints
from saguaro.drafters.forest import DraftSequence, Forest
from saguaro.ops.backend import Backend
from saguaro.speculation.planners.planner import Plan, even_fan_outs

# Rounding must not make an outcome impossible.
_LEAST = 1e-12


class ProbabilityPlanner:
    sees_trees = True

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def plan(self, forest: Forest, proposed: Ints, budget: int) -> Plan:
        nodes = forest.nodes
        rows = nodes.guess[proposed]
        tokens, odds = forest.guesses.tokens[rows], forest.odds[rows]  # [proposed, candidates]
        children = proposed[nodes.depth[proposed] > 0]
        parents = proposed.searchsorted(nodes.parent[children])  # as places in `proposed`

        # A token that was sent cannot be the bonus token. Had the target chosen it, it would have accepted one more.
        is_possible = tokens >= 0
        matches, ranks = (tokens[parents] == nodes.token[children, None]).nonzero()
        is_possible[parents[matches], ranks] = False

        # The accepted path ends at a node if it reaches the node and none of its children.
        ends_here = nodes.chance[proposed] - np.bincount(parents, nodes.chance[children], len(proposed))
        # The bonus token is then one of those that were not sent.
        unsent = np.maximum(_LEAST, 1 - np.where(is_possible, 0, odds).sum(1, np.float64))
        bonus_chances = np.minimum(1, odds / unsent[:, None])
        weights = np.where(is_possible, np.maximum(_LEAST, bonus_chances * ends_here[:, None]), 0).ravel()

        owners = nodes.owner[proposed].repeat(forest.candidates)
        best = np.flatnonzero(self._backend.choose(weights, owners, np.full(len(forest.sequences), budget)))
        return Plan(proposed[best // forest.candidates], tokens.ravel()[best], weights[best])

    def observe(self, sequence: DraftSequence, verified: list[int]) -> None:
        """There is nothing to learn here, since speculation/calibration.py has already corrected the odds."""

    def fan_outs(self, lookahead: int, budget: int) -> Sequence[int]:
        return even_fan_outs(lookahead, budget)
