"""What rollouts have left in a draft's scratch slots: nodes that have run, before the draft trees have them."""

from typing import NamedTuple

import numpy as np

from saguaro.arrays import Flags, Ints, stacked, taken
from saguaro.sampling.coupling import Candidates


class Beams(NamedTuple):
    """What has run for some branches. The rows are their starts, and then the other nodes, level by level."""

    slots: Ints
    branches: Ints  # the row of each one's start
    parents: Ints  # as rows; a start is its own parent
    levels: Ints
    tokens: Ints  # -1 where the beam had no token left
    candidates: Candidates


class RolledSlots:
    """Arrays by slot. Each has one more entry, which the slot -1 finds and which is never rolled."""

    def __init__(self, num_candidates: int) -> None:
        self._start = np.full(1, -1)  # the slot at which its branch starts, or -1 if it is not rolled
        self._level = np.zeros(1, np.int64)
        self._parent = np.full(1, -1)
        self._token = np.full(1, -1)
        self._candidates = Candidates.none(1, num_candidates)

    def cover(self, slots: int) -> None:
        """Makes room for that many."""
        more = slots + 1 - len(self._start)
        if more > 0:
            blank = np.full(more, -1)
            self._start = np.append(self._start, blank)
            self._level = np.append(self._level, blank)
            self._parent = np.append(self._parent, blank)
            self._token = np.append(self._token, blank)
            self._candidates = stacked(self._candidates, Candidates.none(more, self._candidates.tokens.shape[1]))

    def claim(self, slots: Ints, starts: Ints, level: int) -> None:
        """For a step that has been launched."""
        self._start[slots] = starts
        self._level[slots] = level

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

    def has(self, slots: Ints) -> Flags:
        return self._start[slots] >= 0

    def take(self, starts: Ints) -> Beams:
        """Gives up the branches that start in these slots. From then on a slot lives only while a node names it."""
        is_start = np.zeros(len(self._start), np.bool_)
        is_start[starts] = True
        below = np.flatnonzero(is_start[self._start] & ~is_start)
        slots = np.concatenate([starts, below[self._level[below].argsort(kind="stable")]])
        rows = np.empty(len(self._start), np.int64)  # by slot
        rows[slots] = np.arange(len(slots))
        branches = rows[self._start[slots]]
        parents = rows[np.concatenate([starts, self._parent[slots[len(starts) :]]])]
        self._start[slots] = -1
        return Beams(slots, branches, parents, self._level[slots], self._token[slots], taken(self._candidates, slots))
