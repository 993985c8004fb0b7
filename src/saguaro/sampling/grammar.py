"""Structured output through llguidance: which tokens a grammar allows after each prefix.

Verification and branches need many prefixes at once, and copying a parser is slow. So a prefix is
a node of a tree, and one parser for each sequence walks to whichever node is asked about.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from saguaro.errors import OptionError

_END = "<|end of grammar|>"


class Grammars:
    """Compiles grammars for one tokenizer, which it reads only when the first one comes."""

    def __init__(self, tokenizer_json: Callable[[], str]) -> None:
        self._tokenizer_json = tokenizer_json
        self._compiled = functools.lru_cache(32)(self._compile)

    def start(self, lark: str) -> "Prefix":
        return _Parser(self._compiled(lark), self._tokenizer.eos_token).root

    @functools.cached_property
    def _tokenizer(self) -> Any:
        import llguidance
        from tokenizers import Tokenizer

        # Its end token is made up, and comes last. Which real ones end a sequence is for the sampler to say.
        extended = Tokenizer.from_str(self._tokenizer_json())
        extended.add_special_tokens([_END])
        try:
            return llguidance.LLTokenizer(extended.to_str(), eos_token=extended.token_to_id(_END))
        except ValueError as error:
            raise OptionError(f"structured output does not work with this tokenizer: {error}") from None

    def _compile(self, lark: str) -> Any:
        import llguidance

        tokenizer = self._tokenizer
        try:
            matcher = llguidance.LLMatcher(tokenizer, llguidance.LLMatcher.grammar_from_lark(lark), log_level=0)
            problem = matcher.get_error()
        except ValueError as error:
            problem = str(error)
        if problem:
            reason = problem.splitlines()[0].rpartition("failed to compile JSON schema: ")[2]
            raise OptionError(f"the schema or grammar cannot be used: {reason:.500}")
        return matcher


class Prefix:
    __slots__ = ("_parser", "length", "parent", "token")

    def __init__(self, parser: "_Parser", parent: "Prefix | None", token: int) -> None:
        self._parser, self.parent, self.token = parser, parent, token
        self.length: int = 0 if parent is None else parent.length + 1

    def after(self, token: int) -> "Prefix":
        return Prefix(self._parser, self, token)

    def along(self, tokens: Iterable[int]) -> "Prefix":
        return functools.reduce(Prefix.after, tokens, self)

    def admits(self, token: int, end_ids: tuple[int, ...]) -> bool:
        """Whether the token is worth proposing next."""
        return token in end_ids or self.after(token).is_legal()

    def is_legal(self) -> bool:
        return self._parser.walk_to(self)

    def allowed(self, vocab: int, end_ids: tuple[int, ...]) -> NDArray[np.bool_]:
        """Nothing is allowed after an illegal prefix."""
        mask = np.zeros(vocab, np.bool_)
        if self.is_legal():
            bits, may_end = self._parser.next_tokens()
            mask[: len(bits)] = bits[:vocab]
            mask[[token for token in end_ids if token < vocab and may_end]] = True
        return mask


class _Parser:
    def __init__(self, fresh: Any, size: int) -> None:
        self._fresh, self._size = fresh, size
        self._matcher = fresh.deep_copy()
        self.root = Prefix(self, None, -1)
        self._path = [self.root]  # the prefixes that the matcher has gone through

    def walk_to(self, prefix: Prefix) -> bool:
        fork, ahead = prefix, []
        while fork.parent is not None and not (fork.length < len(self._path) and self._path[fork.length] is fork):
            ahead.append(fork)
            fork = fork.parent
        back = len(self._path) - 1 - fork.length
        # An error lasts, and may have come from a mere guess. Some grammars cannot roll back at all.
        if (back and not self._matcher.rollback(back)) or self._matcher.is_error():
            self._matcher, self._path = self._fresh.deep_copy(), [self.root]
            return self.walk_to(prefix)
        del self._path[fork.length + 1 :]
        for step in reversed(ahead):
            if step.token >= self._size or not self._matcher.try_consume_tokens([step.token]):
                return False
            self._path.append(step)
        return True

    def next_tokens(self) -> tuple[NDArray[np.uint8], bool]:
        """A flag for each token, and whether the text may end here."""
        bits = np.unpackbits(np.frombuffer(self._matcher.compute_bitmask(), np.uint8), bitorder="little")
        return bits[: self._size], not self._matcher.is_error() and self._matcher.is_accepting()
