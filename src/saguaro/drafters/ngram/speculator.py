"""Copying in turns with the target. Every model has this unless it is given a draft, so it must cost next to nothing.

It therefore keeps no draft trees, and a round in which nothing matches is one search.
"""

from collections.abc import Sequence

import numpy as np

from saguaro.drafters.ngram.lookup import Lookup, Tree
from saguaro.drafters.ngram.replies import Replies
from saguaro.speculation.config import DraftParams, SearchSpace, TreeConfig
from saguaro.speculation.messages import DraftRequest, Open
from saguaro.speculation.proposal import Proposal
from saguaro.speculation.speculator import NoSpeculator, Status
from saguaro.theory.curves import Curve

# A row is never quite free, whatever the timings say: it has its logits, its draw and its bookkeeping.
_MIN_PATH_PROB = 0.08


class NgramSpeculator(NoSpeculator):
    search_space = SearchSpace("sd")

    def __init__(self, replies: Replies) -> None:
        self._replies = replies
        self._sequences: dict[int, tuple[Lookup, TreeConfig]] = {}
        self._params = DraftParams()
        self._verify_s = Curve({1: 1.0})

    def open(self, message: Open) -> None:
        lookup = Lookup(message.prompt + message.output, message.salt, self._replies)
        self._sequences[message.sequence] = (lookup, message.tree_config)

    def close(self, sequence: int) -> None:
        self._sequences.pop(sequence)[0].close()

    def poll(self) -> Status:
        return Status("ready", 0)

    def propose(self, requests: Sequence[DraftRequest], params: DraftParams, other_rows: int = 0) -> list[Proposal]:
        trees, fixed_rows, optional = [], 0, []
        for request in requests:
            lookup, tree_config = self._sequences[request.sequence]
            lookup.advance(request.verified)
            nodes, depth = min(request.token_budget, tree_config.nodes), min(request.depth, tree_config.depth)
            tree = lookup.tree(nodes, depth, tree_config.children, 0 if tree_config.fixed_size else _MIN_PATH_PROB)
            trees.append((tree, tree_config.fixed_size))
            if tree_config.fixed_size:
                fixed_rows += len(tree.tokens)
            else:
                optional += tree.path_probs
        least = self._least_worth_sending(optional, max(len(requests), other_rows) + fixed_rows, params)
        return [_proposal(tree, 0 if is_fixed else least) for tree, is_fixed in trees]

    def _least_worth_sending(self, path_probs: list[float], taken_rows: int, params: DraftParams) -> float:
        """The path probability down to which nodes give this round the most tokens a second."""
        if not path_probs:
            return 0
        if params is not self._params:
            self._params = params
            self._verify_s = Curve(params.verify_s or {1: 1.0})
        descending = np.array([np.inf, *sorted(path_probs, reverse=True)])
        tokens = taken_rows + np.append(0, descending[1:].cumsum())
        round_s = self._verify_s(taken_rows + np.arange(len(descending))) + params.overhead_s
        return float(descending[(tokens / round_s).argmax()])


def _proposal(tree: Tree, least: float) -> Proposal:
    count = sum(path_prob >= least for path_prob in tree.path_probs)
    return Proposal(tree.tokens[:count], tree.parents[:count])
