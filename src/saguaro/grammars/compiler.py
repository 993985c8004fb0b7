"""Structured output through llguidance: checks grammars, and makes their parsers."""

import contextlib
import functools
import hashlib
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import msgspec
import numpy as np

from saguaro.errors import OptionError
from saguaro.grammars.guide import Guide
from saguaro.grammars.matcher import Matcher
from saguaro.grammars.prefix import Prefix, Walker
from saguaro.grammars.sandbox import LARGE_BYTES, sandbox
from saguaro.grammars.thread import GrammarThread

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_END = "<|end of grammar|>"
# Only the result of checking a grammar is kept, under its digest: at most 2 kB each.
MAX_CHECKS = 1024
# A check follows the grammar for up to this many tokens, as long as it leaves no choice.
_CHECKED_TOKENS = 4
# Each sample has a parser of its own. This is for those of one request together.
MAX_REQUEST_BYTES = 1 << 30


class _Check(NamedTuple):
    problem: str | None
    peak_bytes: int  # of compiling it


class Grammars:
    """The grammars of one tokenizer, which it reads only when the first one comes. Threads may share it."""

    def __init__(self, tokenizer_json: Callable[[], str]) -> None:
        self._read_tokenizer = functools.cache(lambda: _for_llguidance(tokenizer_json()))
        self._reading = threading.Lock()
        self._compiling_large = threading.Lock()
        self._checks: OrderedDict[bytes, _Check] = OrderedDict()

    def guides(self, lark: str, samples: int = 1) -> list[Guide]:
        """For the target, one for each sample. It refuses a grammar with which every sample would fail."""
        digest = hashlib.sha256(lark.encode(errors="surrogatepass")).digest()
        check = self._checks.get(digest)
        if check is None:
            check = self._checks[digest] = self._check(lark)
            if len(self._checks) > MAX_CHECKS:
                self._checks.popitem(last=False)
        if check.problem is not None:
            raise OptionError(f"the schema or grammar cannot be used: {check.problem}")
        if samples * check.peak_bytes > MAX_REQUEST_BYTES:
            raise OptionError(
                f"the schema or grammar takes {check.peak_bytes >> 20} MiB for each sample, "
                f"so n can be at most {MAX_REQUEST_BYTES // check.peak_bytes}"
            )
        return [Guide(functools.partial(self._compile, lark, check.peak_bytes)) for _ in range(samples)]

    def start(self, lark: str, thread: GrammarThread | None = None) -> Prefix:
        """For a draft. The grammar must have passed a sandbox. Its size is unknown here, so it counts as large."""
        self._tokenizer()
        return Prefix(Walker(functools.partial(self._compile, lark, LARGE_BYTES), thread))

    def _tokenizer(self) -> "LLTokenizer":
        with self._reading:
            return self._read_tokenizer()

    def _compile(self, lark: str, peak_bytes: int) -> Matcher:
        """Large grammars take turns, so that the memory of compiling them does not add up."""
        with self._compiling_large if peak_bytes >= LARGE_BYTES else contextlib.nullcontext():
            return Matcher(self._tokenizer(), lark)

    def _check(self, lark: str) -> _Check:
        # The sandbox's child starts while the first grammar has the vocabulary indexed.
        sandbox.warm_up()
        self._tokenizer()
        peak_bytes = sandbox.run("compile", lark).peak_bytes
        problem = GrammarThread().submit(lambda: _first_failure(self._compile(lark, peak_bytes))).result()
        return _Check(problem, peak_bytes)


def _first_failure(matcher: Matcher) -> str | None:
    """Follows a grammar until it offers a choice, since some limits are reached only with the real vocabulary."""
    for _ in range(_CHECKED_TOKENS):
        mask = matcher.mask()
        tokens = np.flatnonzero(mask.allowed(mask.size, ()))
        if mask.may_end or len(tokens) != 1:
            break
        matcher.take(int(tokens[0]))
    return matcher.failure


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[msgspec.Raw]


def _for_llguidance(tokenizer_json: str) -> "LLTokenizer":
    import llguidance

    # Its end token is made up, and comes last. Which real ones end a sequence is for the sampler to say.
    parts = msgspec.json.decode(tokenizer_json, type=dict[str, msgspec.Raw])
    added = msgspec.json.decode(parts.get("added_tokens", b"[]"))
    end_id = max([len(msgspec.json.decode(parts["model"], type=_Model).vocab), *(token["id"] + 1 for token in added)])
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    extended = {**parts, "added_tokens": [*added, {"id": end_id, "content": _END, "special": True, **flags}]}
    try:
        return llguidance.LLTokenizer(msgspec.json.encode(extended).decode(), eos_token=end_id)
    except ValueError as error:
        raise OptionError(f"structured output does not work with this tokenizer: {error}") from None


class DraftGrammars:
    """The grammars of a speculator's sequences. The samples of a request have one grammar, and so share a thread."""

    def __init__(self, grammars: Grammars | None) -> None:
        """Without `grammars`, as when the target's tokenizer is not at hand, the draft ignores them."""
        self._grammars = grammars
        self._threads: dict[str | None, GrammarThread] = {}
        self._sequences: Counter[str | None] = Counter()  # by grammar, or None for those without

    def open(self, lark: str | None) -> Prefix | None:
        self._sequences[lark] += 1
        if lark not in self._threads:
            self._threads[lark] = GrammarThread()
            self._note_company()
        if lark is None or self._grammars is None:
            return None
        return self._grammars.start(lark, self._threads[lark])

    def close(self, lark: str | None) -> None:
        self._sequences[lark] -= 1
        if not self._sequences[lark]:
            del self._sequences[lark], self._threads[lark]
            self._note_company()

    def _note_company(self) -> None:
        for thread in self._threads.values():
            thread.is_alone = len(self._threads) == 1
