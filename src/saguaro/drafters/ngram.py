"""Drafts without a model: finds the longest suffix of the text earlier in it, and copies what followed."""

import math
from collections.abc import Iterator, Sequence
from weakref import WeakKeyDictionary

from saguaro.arrays import Ints
from saguaro.sampling.coupling import Candidates
from saguaro.speculation.drafter import NodeDrafter
from saguaro.speculation.trees import DraftSequence, DraftTrees

# One token in common says little, and more than 32 say no more.
SHORTEST, LONGEST = 2, 32


class NgramDrafter(NodeDrafter):
    def __init__(self) -> None:
        # Each sequence's first tokens, as a character each, so that searching runs in C.
        self._texts: WeakKeyDictionary[DraftSequence, str] = WeakKeyDictionary()

    def candidates_after(self, trees: DraftTrees, nodes: Ints, proposing: bool) -> Candidates:
        return as_candidates(trees, list(self.matches(trees, nodes)))

    def matches(self, trees: DraftTrees, nodes: Ints) -> Iterator[tuple[int, int]]:
        """The longest match after each node."""
        for node in nodes.tolist():
            sequence = trees.sequences[trees.nodes.seq_index[node]]
            text = self._texts.get(sequence, "")
            text = self._texts[sequence] = text + _as_text(sequence.tokens[len(text) :])
            yield longest_match(text + _as_text(trees.path(node)))


def as_candidates(trees: DraftTrees, found: Sequence[tuple[int, int]]) -> Candidates:
    scores = [math.log(max(1, length)) for _, length in found]
    return Candidates.single([token for token, _ in found], trees.num_candidates, scores)


def _as_text(tokens: Sequence[int]) -> str:
    return "".join(map(chr, tokens))


def longest_match(text: str) -> tuple[int, int]:
    """What followed the latest of the longest earlier matches, and that match's length, or 0 for none."""
    token, length = -1, 0
    end = len(text) - 1
    for size in range(SHORTEST, min(LONGEST, end) + 1):
        # A longer match ends no later than the shorter one did.
        start = text.rfind(text[-size:], 0, end)
        if start < 0:
            break
        end = start + size
        token, length = ord(text[end]), size
    return token, length
