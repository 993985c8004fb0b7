"""Holds a draft to a grammar: which tokens are worth proposing after each prefix.

Branches need many prefixes at once, so a prefix is a node of a tree, and one parser for each sequence
walks to whichever node is asked about. The target never relies on these answers. So where one would
take too long, the answer is simply that nothing is worth proposing.
"""

import functools
import time
from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from saguaro.grammars.matcher import Mask, Matcher
from saguaro.grammars.thread import GrammarThread

# Trying a token holds Python's lock. A walker gives up for good once two in a row have taken this long.
_SLOWEST_TOKEN_S = 0.005

_Answer = TypeVar("_Answer")


class Prefix:
    __slots__ = ("_walker", "length", "parent", "token")

    def __init__(self, walker: "Walker", parent: "Prefix | None" = None, token: int = -1) -> None:
        self._walker, self.parent, self.token = walker, parent, token
        self.length: int = 0 if parent is None else parent.length + 1

    def after(self, token: int) -> "Prefix":
        return Prefix(self._walker, self, token)

    def along(self, tokens: Iterable[int]) -> "Prefix":
        return functools.reduce(Prefix.after, tokens, self)

    def admits(self, token: int, end_ids: tuple[int, ...]) -> bool:
        """Whether the token is worth proposing next."""
        return token in end_ids or self.after(token).is_legal()

    def is_legal(self) -> bool:
        return self._walker.is_legal(self)

    def allowed(self, vocab: int, end_ids: tuple[int, ...]) -> NDArray[np.bool_]:
        """Nothing is allowed after an illegal prefix."""
        return self._walker.mask_after(self).allowed(vocab, end_ids)

    def close(self) -> None:
        """Ends the work on its whole tree."""
        self._walker.close()


class Walker:
    def __init__(self, new_matcher: Callable[[], Matcher], thread: GrammarThread | None) -> None:
        """Without a thread it works in the caller's thread, however long that takes."""
        self._new_matcher, self._thread = new_matcher, thread
        self._matcher: Matcher | None = None
        self._path: list[Prefix] = []  # the prefixes that the matcher has gone through, without the empty one
        self._was_slow = False
        self._is_closed = False

    def is_legal(self, prefix: Prefix) -> bool:
        return self._answer(lambda: self._walk_to(prefix)) is not None

    def mask_after(self, prefix: Prefix) -> Mask:
        def compute() -> Mask | None:
            matcher = self._walk_to(prefix)
            return None if matcher is None else matcher.mask()

        return self._answer(compute) or Mask()

    def close(self) -> None:
        self._is_closed = True
        self._matcher = None
        self._path = []

    def _answer(self, question: Callable[[], _Answer | None]) -> _Answer | None:
        if self._is_closed:
            return None
        return self._thread.attempt(question) if self._thread else question()

    def _walk_to(self, prefix: Prefix) -> Matcher | None:
        """Moves the matcher to the end of the prefix. Returns it, or None if the prefix is illegal."""
        matcher, path = self._matcher, self._path
        # Climb to the fork, where the prefix leaves the matcher's path, and note the steps on the way.
        fork = prefix
        ahead = []
        while fork.parent is not None and not (fork.length <= len(path) and path[fork.length - 1] is fork):
            ahead.append(fork)
            fork = fork.parent
        back = len(path) - fork.length
        # Start afresh if the matcher cannot go back to the fork, or has failed. A drafted token may have caused that.
        if matcher is None or (back and not matcher.take_back(back)) or matcher.failure is not None:
            matcher = self._matcher = self._new_matcher()
            ahead += reversed(path[: fork.length])
            path.clear()
        del path[fork.length :]
        for step in reversed(ahead):
            if self._is_closed or not self._try(matcher, step.token):
                return None
            path.append(step)
        return matcher

    def _try(self, matcher: Matcher, token: int) -> bool:
        start_s = time.thread_time()
        is_legal = matcher.try_take(token)
        is_slow = time.thread_time() - start_s > _SLOWEST_TOKEN_S
        if is_slow and self._was_slow and self._thread:
            self.close()
        self._was_slow = is_slow
        return is_legal
