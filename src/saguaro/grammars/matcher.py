"""One of llguidance's parsers, within fixed limits.

Its lexer is built as the text goes on, and counts its work against the limits. A copy of a parser
would share that lexer, with its memory, its lock and its errors. So each matcher is compiled afresh.
"""

import time
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from saguaro.grammars.parser_limits import limits, reason_of

if TYPE_CHECKING:
    from llguidance import LLTokenizer

# Taking a token holds Python's lock. After a mask that took this long, it goes a slower way that does not.
_SLOW_MASK_S = 0.005


class Mask(NamedTuple):
    """What may come next."""

    bits: bytes = b""  # one for each token
    size: int = 0  # of the tokenizer
    may_end: bool = False
    failure: str | None = None  # why the grammar cannot go on

    def allowed(self, vocab: int, end_ids: NDArray[np.int64] | tuple[int, ...]) -> NDArray[np.bool_]:
        flags = np.zeros(vocab, np.bool_)
        count = min(self.size, vocab)
        flags[:count] = np.unpackbits(np.frombuffer(self.bits, np.uint8), count=count, bitorder="little")
        if self.may_end:
            ends = np.asarray(end_ids, np.int64)
            flags[ends[ends < vocab]] = True
        return flags


class Matcher:
    """Compiling and `mask` let other Python threads run meanwhile.

    Its grammar must have passed the sandbox, and it needs the large stack of a thread.
    """

    def __init__(self, tokenizer: "LLTokenizer", lark: str) -> None:
        from llguidance import LLMatcher

        self._tokenizer = tokenizer
        self._size: int = tokenizer.eos_token  # which is made up, and comes last
        self._inner = LLMatcher(tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits())
        self._mask_s = 0.0

    @property
    def failure(self) -> str | None:
        """Why the parser cannot go on, if it cannot. It never recovers from that."""
        return reason_of(self._inner.get_error()) if self._inner.is_error() else None

    def mask(self) -> Mask:
        start_s = time.thread_time()
        bits = self._inner.compute_bitmask()
        self._mask_s = time.thread_time() - start_s
        if (failure := self.failure) is not None:
            return Mask(failure=failure)
        return Mask(bits, self._size, self._inner.is_accepting())

    def take(self, token: int) -> None:
        """For a token that the last mask allowed."""
        if self._mask_s < _SLOW_MASK_S:
            self._inner.consume_token(token)
            return
        from llguidance import LLExecutor, LLMatcher

        # llguidance lets go of the lock only for two parsers or more. The second is a broken one, which does nothing.
        idle = LLMatcher(self._tokenizer, "", log_level=0)
        LLExecutor(1).consume_token_par([(self._inner, token), (idle, token)])

    def try_take(self, token: int) -> bool:
        """For any token. It says whether that was legal."""
        return token < self._size and bool(self._inner.try_consume_tokens([token]))

    def take_back(self, tokens: int) -> bool:
        """Undoes the last few tokens, and says whether it could. Some grammars do not allow it."""
        return self._inner.rollback(tokens)
