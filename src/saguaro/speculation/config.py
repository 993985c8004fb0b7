"""What speculation is told: the limits that the user has set, and what the policy has chosen within them."""

import math

import msgspec

from saguaro.theory.trees import tree_width

# The largest cache budget, the paper's B.
MAX_BUDGET = 256
# How often a small sibling of the target chooses the target's token. It is assumed until it has been measured.
USUAL_ACCEPTANCE = 0.75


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


class SearchSpace(msgspec.Struct, frozen=True):
    """What a speculator can do, given the user's settings and its drafter. The policy chooses within this."""

    mode: str = "ar"
    trees: bool = True  # its drafter and its planner are of use for trees
    budget: int = 0  # the size of its cache if that is fixed, or else 0
    backups: tuple[str, ...] = ("draft", "ngram")  # "draft" is the slow backup, and "ngram" stands for any fast one
    interruptible: bool = True  # an outcome stops the drafting ahead
    reads_states: bool = False  # its drafter is a head
    may_wait: bool = False  # it may stop drafting ahead, and wait for the target's states instead


class DraftParams(msgspec.Struct, frozen=True):
    """What the engine's policy has chosen for drafting, and the estimates from which the speculator prices its work."""

    verify_s: dict[int, float] = {}  # the time of a target pass, by its rows; empty until one has been timed
    draft_s: dict[int, float] = {}  # the same for a draft step
    pick_s: dict[int, float] = {}  # the same for a step that only picks tokens, and runs no model
    overhead_s: float = 0.0  # the engine's own time in a round
    tokens_per_s: float = 0.0  # the engine's speed, which turns a time into a price in tokens
    acceptance: float = USUAL_ACCEPTANCE
    budget: int = 4  # outcomes to cache for each sequence; with 0 nothing is drafted ahead
    backup: str = "draft"  # who drafts after a miss: "draft" is the primary, and any other name the fast backup
