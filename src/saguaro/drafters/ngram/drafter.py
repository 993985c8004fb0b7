"""Copying on the draft trees: as the fast backup, in a model's place where the text repeats, or drafting ahead."""

import math

import numpy as np

from saguaro.arrays import Flags, Ints
from saguaro.drafters.ngram.lookup import Continuation, Lookup
from saguaro.drafters.ngram.replies import Replies
from saguaro.sampling.coupling import Candidates
from saguaro.speculation.drafter import NodeDrafter
from saguaro.speculation.trees import DraftSequence, DraftTrees

# From this chance on, a copied token is right as often as a small model's, and takes no step.
SURE = 0.8
_NOTHING = Continuation(-1, 1.0)


class NgramDrafter(NodeDrafter):
    gives_probabilities = True

    def __init__(self, replies: Replies | None = None) -> None:
        self._replies = replies or Replies(0)
        self._lookups: dict[DraftSequence, Lookup] = {}

    def open(self, sequence: DraftSequence) -> None:
        self._lookups[sequence] = Lookup(sequence.tokens, sequence.salt, self._replies)

    def close(self, trees: DraftTrees, sequence: DraftSequence) -> None:
        self._lookup(sequence).close()
        del self._lookups[sequence]

    def candidates_after(self, trees: DraftTrees, nodes: Ints, proposing: bool) -> Candidates:
        best = self._best(trees, nodes)
        scores = [math.log(max(1e-9, own.chance)) for own in best]
        return Candidates.single([own.token for own in best], trees.num_candidates, scores)

    def is_sure(self, trees: DraftTrees, nodes: Ints) -> Flags:
        return np.array([own.token >= 0 and own.chance >= SURE for own in self._best(trees, nodes)], np.bool_)

    def _best(self, trees: DraftTrees, nodes: Ints) -> list[Continuation]:
        lookups = (self._lookup(trees.sequences[seq_index]) for seq_index in trees.nodes.seq_index[nodes].tolist())
        found = (lookup.continuations(trees.path(node)) for lookup, node in zip(lookups, nodes.tolist(), strict=True))
        return [own[0] if own else _NOTHING for own in found]

    def _lookup(self, sequence: DraftSequence) -> Lookup:
        lookup = self._lookups[sequence]
        lookup.advance(sequence.tokens[len(lookup) :])
        return lookup
