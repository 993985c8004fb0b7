"""The shape of a proposal, and what a shape yields. A chain is the tree that has one node at each depth."""

import math
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

# A number, or an array with one for each of many configurations that are weighed at once. The formulas return whichever
# they are given, which a union could not tell the type checker.
Numbers = Any

# Offering the target F tokens in place of one leaves F to the power of -POWER of the rejections. It is
# the law that the paper finds for fan-out, and SmolLM2's trees follow it within a few percent.
POWER = 0.5


class TreeConfig(msgspec.Struct, frozen=True):
    """The limits of a sequence's proposals. A limit that is not fixed is a maximum, and each round uses what pays."""

    depth: int = 0  # the paper's lookahead, K
    nodes: int = 0
    fixed_depth: bool = True
    fixed_size: bool = True
    is_chain: bool = True

    @staticmethod
    def chain(length: int, fixed: bool = True) -> "TreeConfig":
        return TreeConfig(length, length, fixed, fixed)

    @staticmethod
    def tree(nodes: int, depth: int, fixed_depth: bool = True, fixed_size: bool = True) -> "TreeConfig":
        return TreeConfig(min(depth, nodes), nodes, fixed_depth, fixed_size, is_chain=False)

    @property
    def width(self) -> int:
        """The most nodes that one draft step expands."""
        return 1 if self.is_chain else int(tree_width(self.nodes))

    @property
    def children(self) -> int:
        """The most children that a node gets. A shallow tree needs many to reach its size."""
        return 1 if self.is_chain else max(6, 2 * math.ceil(self.nodes / max(1, self.depth)))

    def useful_nodes(self, nodes: int, depth: int) -> int:
        """How many of that many nodes fit into that depth."""
        return min(nodes, depth) if self.is_chain or not depth else nodes


def tree_width(nodes: Numbers) -> Numbers:
    """Wider steps than this add next to nothing to a tree of that size."""
    return np.ceil(np.sqrt(nodes + 1))


def acceptance_with_siblings(acceptance: float, nodes: Numbers, depth: Numbers) -> Numbers:
    """The chance of going one deeper, in a tree that was grown best first."""
    return 1 - (1 - acceptance) * np.maximum(1, nodes / np.maximum(1, depth)) ** -POWER


def tree_tokens(acceptance: float, nodes: Numbers, depth: Numbers) -> Numbers:
    """The tokens that a round yields, with the bonus token."""
    onward = np.minimum(acceptance_with_siblings(acceptance, nodes, depth), 1 - 1e-9)
    return (1 - onward ** (depth + 1)) / (1 - onward)


def miss_share(nodes: Numbers, budget: Numbers) -> Numbers:
    """The miss rate is about proportional to this.

    A proposal and the speculation cache draw on the same likely tokens. The more of them the proposal
    takes, the harder are the outcomes that it leaves to guess.
    """
    return (nodes + 1) / (nodes + 1 + budget)


# A draft is either sure of a token, or spreads its chance over a few in about these shares.
_SURE, _UNSURE = 0.98, np.array([0.45, 0.2, 0.09, 0.05])


def expansion_gain(path_probs: NDArray[np.float64], prices: Numbers, acceptance: float, children: Numbers) -> Numbers:
    """The tokens that expanding each node is expected to add, if a child is sent only where it beats the price."""
    sure_share = min(1.0, max(0.0, (acceptance - _UNSURE[0]) / (_SURE - _UNSURE[0])))
    unsure = _UNSURE * min(1.0, acceptance / _UNSURE[0])
    may_be_child = np.arange(len(unsure))[:, None] < children  # [ranks, nodes]
    surplus = np.where(may_be_child, np.maximum(0, path_probs * unsure[:, None] - prices), 0)
    return sure_share * np.maximum(0, path_probs * _SURE - prices) + (1 - sure_share) * surplus.sum(0)
