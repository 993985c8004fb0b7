"""The interface of a planner inside the engine. planners/plugin.py has the simpler one, for chains."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from saguaro.arrays import Doubles, Ints
from saguaro.speculation.trees import DraftSequence, DraftTrees


class PredictedOutcomes(NamedTuple):
    """Outcomes. Each is the last accepted node, and the bonus token after it."""

    nodes: Ints
    tokens: Ints
    weights: Doubles  # positive; the likelier outcomes are drafted for first, and further


class NodePlanner(Protocol):
    sees_trees: bool

    def plan(self, trees: DraftTrees, proposed: Ints, budget: int) -> PredictedOutcomes:
        """At most `budget` outcomes for each sequence. `proposed` are the roots and nodes of whole proposals."""

    def observe(self, sequence: DraftSequence, verified: list[int]) -> None:
        """Learns what came of a sequence's proposal."""

    def fan_outs(self, lookahead: int, budget: int) -> Sequence[int]:
        """How many bonus tokens it expects to cache at each accepted length, before any token is drawn."""


def even_fan_outs(lookahead: int, budget: int) -> list[int]:
    share, extra = divmod(budget, lookahead + 1)
    return [share + 1] * extra + [share] * (lookahead + 1 - extra)
