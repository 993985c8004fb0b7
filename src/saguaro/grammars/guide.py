"""Holds the target to a grammar.

A guide sees only the tokens that the target has chosen, each after one mask. Its parser therefore does
the same work in every mode and batch, and a grammar that reaches a limit does so at the same token.
"""

from collections.abc import Callable
from concurrent.futures import Future

from saguaro.grammars.matcher import Mask, Matcher
from saguaro.grammars.thread import GrammarThread


class Guide:
    """Each mask is computed in a thread. Until `start`, a guide costs nothing."""

    def __init__(self, new_matcher: Callable[[], Matcher]) -> None:
        self._new_matcher = new_matcher
        self._thread: GrammarThread | None = None
        self._coming: Future[tuple[Matcher, Mask]] | None = None

    @property
    def coming(self) -> Future[tuple[Matcher, Mask]]:
        """The work on the next token's mask."""
        assert self._coming is not None
        return self._coming

    @property
    def mask(self) -> Mask:
        return self.coming.result()[1]

    def start(self, thread: GrammarThread) -> None:
        """Begins the first mask. A second call, as after a pre-emption, changes nothing."""
        if self._thread is None:
            self._thread = thread
            self._coming = thread.submit(self._first)

    def wait_for_mask(self) -> bool:
        """Waits for as long as the thread allows, and says whether the next token's mask is there."""
        assert self._thread is not None
        return self._thread.wait(self.coming)

    def advance(self, token: int) -> None:
        assert self._thread is not None
        matcher = self.coming.result()[0]

        def following() -> tuple[Matcher, Mask]:
            matcher.take(token)
            return matcher, matcher.mask()

        self._coming = self._thread.submit(following)

    def close(self) -> None:
        """Lets go of the parser. A mask that is under way is finished, and no other is begun."""
        if self._coming is not None:
            self._coming.cancel()
            self._coming = None

    def _first(self) -> tuple[Matcher, Mask]:
        matcher = self._new_matcher()
        return matcher, matcher.mask()
