"""Structured output through llguidance: checks grammars, and makes their parsers."""

import functools
import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from saguaro.errors import OptionError
from saguaro.sampling.guide import Guide
from saguaro.sampling.lane import Lane
from saguaro.sampling.matcher import Matcher
from saguaro.sampling.prefix import Prefix, Walker

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_END = "<|end of grammar|>"
# Only the verdict on a grammar is kept, under its digest: at most 2 kB each.
MOST_VERDICTS = 1024
# A check follows the grammar for up to this many tokens, as long as it leaves no choice.
_REHEARSED_TOKENS = 4


class Grammars:
    """The grammars of one tokenizer, which it reads only when the first one comes. Threads may share it."""

    def __init__(self, tokenizer_json: Callable[[], str]) -> None:
        self._read_tokenizer = functools.cache(lambda: _for_llguidance(tokenizer_json()))
        self._reading = threading.Lock()
        self._problems: OrderedDict[bytes, str | None] = OrderedDict()

    def check(self, lark: str) -> None:
        """Refuses a grammar with which every sample would fail."""
        digest = hashlib.sha256(lark.encode(errors="surrogatepass")).digest()
        try:
            problem = self._problems[digest]
        except KeyError:
            problem = self._problems[digest] = self._rehearse(lark)
            if len(self._problems) > MOST_VERDICTS:
                self._problems.popitem(last=False)
        if problem is not None:
            raise OptionError(f"the schema or grammar cannot be used: {problem}")

    def guide(self, lark: str) -> Guide:
        """For the target."""
        return Guide(self._compiler(lark))

    def start(self, lark: str, lane: Lane | None = None) -> Prefix:
        """For a draft."""
        return Prefix(Walker(self._compiler(lark), lane))

    def _compiler(self, lark: str) -> Callable[[], Matcher]:
        with self._reading:
            return functools.partial(Matcher, self._read_tokenizer(), lark)

    def _rehearse(self, lark: str) -> str | None:
        try:
            matcher = self._compiler(lark)()
        except UnicodeError as error:
            return str(error)
        for _ in range(_REHEARSED_TOKENS):
            mask = matcher.mask()
            tokens = np.flatnonzero(mask.allowed(mask.size, ()))
            if mask.may_end or len(tokens) != 1:
                break
            matcher.take(int(tokens[0]))
        return matcher.failure


def _for_llguidance(tokenizer_json: str) -> "LLTokenizer":
    import llguidance
    from tokenizers import Tokenizer

    # Its end token is made up, and comes last. Which real ones end a sequence is for the sampler to say.
    extended = Tokenizer.from_str(tokenizer_json)
    extended.add_special_tokens([_END])
    try:
        return llguidance.LLTokenizer(extended.to_str(), eos_token=extended.token_to_id(_END))
    except ValueError as error:
        raise OptionError(f"structured output does not work with this tokenizer: {error}") from None
