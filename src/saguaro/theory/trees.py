"""What a tree of drafted tokens yields. A chain is the tree that has one node at each depth."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# A number, or an array with one for each of many configurations that are weighed at once. The formulas return whichever
# they are given, which a union could not tell the type checker.
Numbers = Any

# Offering the target F tokens in place of one leaves F to the power of -POWER of the rejections. It is
# the law that the paper finds for fan-out, and SmolLM2's trees follow it within a few percent.
POWER = 0.5


def tree_width(nodes: Numbers) -> Numbers:
    """Wider steps than this add next to nothing to a tree of that size."""
    return np.ceil(np.sqrt(nodes + 1))


def acceptance_with_siblings(acceptance: float, nodes: Numbers, depth: Numbers) -> Numbers:
    """The probability of going one deeper, in a tree that was grown best first."""
    return 1 - (1 - acceptance) * np.maximum(1, nodes / np.maximum(1, depth)) ** -POWER


def tree_tokens(acceptance: float, nodes: Numbers, depth: Numbers) -> Numbers:
    """The tokens that a round yields, with the bonus token."""
    onward = np.minimum(acceptance_with_siblings(acceptance, nodes, depth), 1 - 1e-9)
    return (1 - onward ** (depth + 1)) / (1 - onward)


def miss_share(nodes: Numbers, budget: Numbers) -> Numbers:
    """The miss rate is about proportional to this.

    A proposal and the speculation cache draw on the same likely tokens. The more of them the proposal
    takes, the harder are the outcomes that it leaves to predict.
    """
    return (nodes + 1) / (nodes + 1 + budget)


# A draft is either sure of a token, or spreads its probability over a few in about these shares.
_SURE, _UNSURE = 0.98, np.array([0.45, 0.2, 0.09, 0.05])


def expansion_gain(path_probs: NDArray[np.float64], prices: Numbers, acceptance: float, children: Numbers) -> Numbers:
    """The tokens that expanding each node is expected to add, if a child is sent only where it beats the price."""
    sure_share = min(1.0, max(0.0, (acceptance - _UNSURE[0]) / (_SURE - _UNSURE[0])))
    unsure = _UNSURE * min(1.0, acceptance / _UNSURE[0])
    may_be_child = np.arange(len(unsure))[:, None] < children  # [ranks, nodes]
    surplus = np.where(may_be_child, np.maximum(0, path_probs * unsure[:, None] - prices), 0)
    return sure_share * np.maximum(0, path_probs * _SURE - prices) + (1 - sure_share) * surplus.sum(0)
