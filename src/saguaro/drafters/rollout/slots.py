"""What rollouts have left in a draft's scratch slots: nodes that have run, before the draft trees have them."""

import numpy as np

from saguaro.arrays import Flags, Ints, stacked, taken
from saguaro.sampling.coupling import Candidates


class RolledSlots:
    """Arrays by slot. Each has one more entry, which the slot -1 finds and which is never rolled."""

    def __init__(self, num_candidates: int) -> None:
        self._start = np.full(1, -1)  # the slot at which its branch starts, or -1 if it is not rolled
        self._steps_below = np.zeros(1, np.int64)
        self._parent = np.full(1, -1)
        self._token = np.full(1, -1)
        self._candidates = Candidates.none(1, num_candidates)

    def cover(self, slots: int) -> None:
        """Makes room for that many."""
        more = slots + 1 - len(self._start)
        if more > 0:
            blank = np.full(more, -1)
            self._start = np.append(self._start, blank)
            self._steps_below = np.append(self._steps_below, blank)
            self._parent = np.append(self._parent, blank)
            self._token = np.append(self._token, blank)
            self._candidates = stacked(self._candidates, Candidates.none(more, self._candidates.tokens.shape[1]))

    def claim(self, slots: Ints, starts: Ints, steps_below: int) -> None:
        """For a step that has been launched."""
        self._start[slots] = starts
        self._steps_below[slots] = steps_below

    def fill(self, slots: Ints, parents: Ints, tokens: Ints, candidates: Candidates) -> None:
        """For a step that has been read."""
        self._parent[slots] = parents
        self._token[slots] = tokens
        self._candidates.tokens[slots] = candidates.tokens
        self._candidates.scores[slots] = candidates.scores

    def keep_branches(self, named: Ints) -> Ints:
        """A branch lives while a node names the slot of its start. Returns the slots of those that do."""
        is_named = np.zeros(len(self._start), np.bool_)
        is_named[named] = True
        self._start[~is_named[self._start]] = -1
        return np.flatnonzero(self._start >= 0)

    def steps_below(self, slots: Ints) -> Ints:
        """How many more steps ran after each slot's, or -1 if it is not rolled."""
        return np.where(self.has(slots), self._steps_below[slots], -1)

    def has(self, slots: Ints) -> Flags:
        return self._start[slots] >= 0

    def candidates(self, slots: Ints) -> Candidates:
        return taken(self._candidates, slots)

    def children(self, parents: Ints, tokens: Ints) -> Ints:
        """The slot in which each token ran after its parent's, or -1."""
        slots = np.flatnonzero((self._start >= 0) & (self._parent >= 0))
        by_edge = dict(zip(_edges(self._parent[slots], self._token[slots]), slots.tolist(), strict=True))
        return np.array([by_edge.get(edge, -1) for edge in _edges(parents, tokens)], np.int64)


def _edges(parents: Ints, tokens: Ints) -> list[tuple[int, int]]:
    return list(zip(parents.tolist(), tokens.tolist(), strict=True))
