"""Caches the likeliest outcomes of this very round, judged by the draft's own calibrated scores.

An outcome's probability is that of the accepted path ending at its node, times that of its bonus token.
"""

from collections.abc import Sequence

import numpy as np

from saguaro.arrays import Ints
from saguaro.ops.top_k import top_k_by_group
from saguaro.speculation.planners.planner import PredictedOutcomes, even_fan_outs
from saguaro.speculation.trees import DraftSequence, DraftTrees

# Rounding must not make an outcome impossible.
_LEAST = 1e-12


class ProbabilityPlanner:
    sees_trees = True

    def plan(self, trees: DraftTrees, proposed: Ints, budget: int) -> PredictedOutcomes:
        nodes = trees.nodes
        rows = nodes.candidate_row[proposed]
        tokens, token_probs = trees.candidates.tokens[rows], trees.token_probs[rows]  # [proposed, candidates]
        children = proposed[nodes.depth[proposed] > 0]
        parents = proposed.searchsorted(nodes.parent[children])  # as places in `proposed`

        # A token that was sent cannot be the bonus token. Had the target chosen it, it would have accepted one more.
        is_possible = tokens >= 0
        matches, ranks = (tokens[parents] == nodes.token[children, None]).nonzero()
        is_possible[parents[matches], ranks] = False

        # The accepted path ends at a node if it reaches the node and none of its children.
        ends_here = nodes.path_prob[proposed] - np.bincount(parents, nodes.path_prob[children], len(proposed))
        # The bonus token is then one of those that were not sent.
        unsent = np.maximum(_LEAST, 1 - np.where(is_possible, 0, token_probs).sum(1, np.float64))
        bonus_probs = np.minimum(1, token_probs / unsent[:, None])
        weights = np.where(is_possible, np.maximum(_LEAST, bonus_probs * ends_here[:, None]), 0).ravel()

        seq_indices = nodes.seq_index[proposed].repeat(trees.num_candidates)
        best = np.flatnonzero(top_k_by_group(weights, seq_indices, np.full(len(trees.sequences), budget)))
        return PredictedOutcomes(proposed[best // trees.num_candidates], tokens.ravel()[best], weights[best])

    def observe(self, sequence: DraftSequence, verified: list[int]) -> None:
        """There is nothing to learn here, since speculation/calibration.py has already corrected the probabilities."""

    def fan_outs(self, lookahead: int, budget: int) -> Sequence[int]:
        return even_fan_outs(lookahead, budget)
