"""One sequence's text, and the chance that it goes on as it has before.

That chance follows the length of the match, and how often matches of that length have been right in this sequence.
Other requests have no say in it, so an edit after a hundred chats is drafted as boldly as the first.
"""

import bisect
import heapq
from collections.abc import Sequence
from typing import NamedTuple

from saguaro.drafters.ngram.replies import Replies
from saguaro.ops._native import TextIndex

# Matches are classed by the least of these lengths that they reach. Each class starts with this chance of being right.
_LENGTHS = (1, 2, 3, 4, 6, 9, 16, TextIndex.LONGEST)
_USUAL_CHANCES = (0.15, 0.3, 0.45, 0.55, 0.68, 0.78, 0.87, 0.94)
# A token has this share of that chance if it is not the best, or if another has as long a match.
_RIVAL_SHARE = 0.6
# The usual chance counts as this many tokens of the sequence's own, and the record has at most that many.
_USUAL_WEIGHT, _MAX_WEIGHT = 5, 64
_MAX_CONTINUATIONS = 4


class Continuation(NamedTuple):
    token: int
    chance: float


class Tree(NamedTuple):
    """As in a `Proposal`. The likeliest nodes come first."""

    tokens: list[int]
    parents: list[int]
    path_probs: list[float]


class _Record:
    """How often each class of match has been right."""

    def __init__(self, chances: Sequence[float]) -> None:
        self.chances = list(chances)
        self._weights = [_USUAL_WEIGHT] * len(chances)

    def add(self, length_class: int, was_right: bool) -> None:
        weight = self._weights[length_class] = min(_MAX_WEIGHT, self._weights[length_class] + 1)
        self.chances[length_class] += (was_right - self.chances[length_class]) / weight


class Lookup:
    def __init__(self, tokens: list[int], salt: bytes, replies: Replies) -> None:
        self._salt = salt
        self._replies = replies
        self._index = TextIndex()
        self._index.extend(tokens)
        self._end = tokens[-TextIndex.LONGEST :]
        self._reply: list[int] = []
        self._clear = _Record(_USUAL_CHANCES)
        self._contested = _Record([_RIVAL_SHARE * chance for chance in _USUAL_CHANCES])

    def __len__(self) -> int:
        return len(self._index)

    def advance(self, verified: list[int]) -> None:
        """The record counts every token, whether or not it was proposed."""
        for token in verified:
            if matches := self._matches(self._end):
                self._record_of(matches).add(_class_of(matches[0][1]), matches[0][0] == token)
            self._index.extend([token])
            self._end = [*self._end[1 - TextIndex.LONGEST :], token]
        self._reply += verified

    def close(self) -> None:
        self._replies.add(self._salt, self._reply)

    def continuations(self, path: list[int]) -> list[Continuation]:
        """Of the text with these further tokens. The likeliest comes first."""
        matches = self._matches(self._end + path)
        found: list[Continuation] = []
        left = 1.0
        for rank, (token, length) in enumerate(matches[:_MAX_CONTINUATIONS]):
            record = self._contested if rank else self._record_of(matches)
            chance = left * record.chances[_class_of(length)]
            found.append(Continuation(token, min(chance, found[-1].chance) if found else chance))
            left -= chance
        return found

    def tree(self, nodes: int, depth: int, children: int, min_prob: float) -> Tree:
        """Grows best first, until no further node would have `min_prob`."""
        tree = Tree([], [], [])
        # Each entry has minus its path probability, its parent and its path.
        frontier: list[tuple[float, int, list[int]]] = []

        def expand(node: int, path: list[int], path_prob: float) -> None:
            for token, chance in self.continuations(path)[:children] if len(path) < depth else ():
                if path_prob * chance >= min_prob:
                    heapq.heappush(frontier, (-path_prob * chance, node, [*path, token]))

        expand(-1, [], 1.0)
        while frontier and len(tree.tokens) < nodes:
            negative_prob, parent, path = heapq.heappop(frontier)
            tree.tokens.append(path[-1])
            tree.parents.append(parent)
            tree.path_probs.append(-negative_prob)
            expand(len(tree.tokens) - 1, path, -negative_prob)
        return tree

    def _matches(self, context: list[int]) -> list[tuple[int, int]]:
        """Tokens with the lengths of their matches, longest first. Of equals, the sequence's own come first."""
        matches = self._index.continuations(context)
        if earlier := self._replies.index(self._salt):
            lengths = dict(matches)
            for token, length in earlier.continuations(context):
                lengths[token] = max(length, lengths.get(token, 0))
            matches = sorted(lengths.items(), key=lambda match: -match[1])
        return matches

    def _record_of(self, matches: list[tuple[int, int]]) -> _Record:
        return self._contested if len(matches) > 1 and matches[1][1] == matches[0][1] else self._clear


def _class_of(length: int) -> int:
    return bisect.bisect_right(_LENGTHS, length) - 1
