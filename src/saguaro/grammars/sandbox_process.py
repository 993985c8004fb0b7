"""The child process of sandbox.py: sets its own bounds, and then answers one task after another."""

import functools
import json
import os
import re
import resource
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from saguaro.errors import OptionError
from saguaro.grammars.leniency import enforceable_part
from saguaro.grammars.parser_limits import limits, reason_of
from saguaro.grammars.sandbox import MAX_BYTES, MAX_CPU_S, STACK_BYTES, Answer, Task

# How a grammar names a token: as <|name|>, or by ids, as <[7]> or <[^7,10-12]>.
_TOKEN_NAME = re.compile(r"<[^<>\s\[][^<>\s]*>")
_TOKEN_IDS = re.compile(r"<\[[^<>\s]*>")
_MAX_VOCAB = 1 << 20


class _ByteVocabulary:
    """Stands in for the model's, which takes a second to index. It has every token that one grammar names."""

    bos_token_id = None
    eos_token_id = 256

    def __init__(self, names: frozenset[str], size: int) -> None:
        self.tokens = [bytes([byte]) for byte in range(256)]
        self.tokens += [b"<end>", *(name.encode() for name in names)]
        self.special_token_ids = list(range(256, len(self.tokens)))
        self.tokens += [b""] * (size - len(self.tokens))

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


@functools.lru_cache(maxsize=2)
def _tokenizer(names: frozenset[str], size: int) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_ByteVocabulary(names, size)))


def _compile(lark: str) -> Callable[[], None]:
    """Does all that the engine will do before the first token."""
    ids = [int(digits) for ranges in _TOKEN_IDS.findall(lark) for digits in re.findall(r"[0-9]{1,10}", ranges)]
    size = max((token + 2 for token in ids if token < _MAX_VOCAB), default=0)
    tokenizer = _tokenizer(frozenset(_TOKEN_NAME.findall(lark)), size)

    def work() -> None:
        matcher = LLMatcher(tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits())
        if matcher.is_error():
            raise OptionError(reason_of(matcher.get_error()))
        matcher.compute_bitmask()

    return work


def _enforceable(schemas: str) -> Callable[[], Any]:
    return lambda: list(map(enforceable_part, json.loads(schemas)))


def _gbnf_to_lark(grammar: str) -> Callable[[], str]:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    return lambda: gbnf_to_lark(grammar)


# Each prepares its task, and returns the part whose memory counts.
_TASKS: dict[Task, Callable[[str], Callable[[], Any]]] = {
    "compile": _compile,
    "enforceable": _enforceable,
    "gbnf_to_lark": _gbnf_to_lark,
}


def _peak_bytes() -> int:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux that figure starts at the parent's.
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM:"))


def _answer(task: Task, text: str) -> Answer:
    before_bytes = _peak_bytes()
    try:
        work = _TASKS[task](text)
        before_bytes = _peak_bytes()
        return Answer(work(), None, _peak_bytes() - before_bytes)
    except MemoryError:
        os.abort()  # as llguidance does
    except Exception as error:  # the errors of the GBNF reader have no base of their own
        return Answer(None, f"{error!s:.500}", _peak_bytes() - before_bytes)


def _serve() -> None:
    for line in sys.stdin.buffer:
        # When this timer runs out, its signal ends the process.
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_S)
        answer = _answer(*json.loads(line))
        signal.setitimer(signal.ITIMER_PROF, 0)
        sys.stdout.write(json.dumps(answer) + "\n")
        sys.stdout.flush()


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":  # elsewhere this is not enforced, and the time bounds the memory
        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        soft = MAX_BYTES if hard == resource.RLIM_INFINITY else min(MAX_BYTES, hard)
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    # Only a new thread's stack has a size that does not depend on the user's shell.
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_serve).start()


if __name__ == "__main__":
    main()
