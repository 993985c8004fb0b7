"""Drafts without a model: finds the longest suffix of the text earlier in it, and copies what followed."""

import math
from collections.abc import Sequence

from saguaro.drafters.drafter import Branch, Context, Drafter
from saguaro.sampling.coupling import Guess

# One token in common says little, and more than 32 say no more.
SHORTEST, LONGEST = 2, 32


class NgramDrafter(Drafter):
    def __init__(self) -> None:
        self._lines: dict[Context, str] = {}  # a character for each token, so that searching runs in C

    def open(self, context: Context) -> None:
        self._lines[context] = _as_text(context.line)

    def close(self, context: Context) -> None:
        del self._lines[context]

    def adopt(self, branch: Branch) -> None:
        self._lines[branch.context] = self._text(branch)

    def guess(self, branches: Sequence[Branch]) -> list[Guess | None]:
        matches = [longest_match(self._text(branch)) for branch in branches]
        return [Guess(token, [token], [math.log(length)]) if length else None for token, length in matches]

    def _text(self, branch: Branch) -> str:
        return self._lines[branch.context][: branch.fork] + _as_text(branch.tail)


def _as_text(tokens: Sequence[int]) -> str:
    return "".join(map(chr, tokens))


def longest_match(text: str) -> tuple[int, int]:
    """What followed the latest of the longest earlier matches, and that match's length, or 0 for none."""
    token, length, end = -1, 0, len(text) - 1
    for size in range(SHORTEST, min(LONGEST, end) + 1):
        # A longer match ends no later than the shorter one did.
        start = text.rfind(text[-size:], 0, end)
        if start < 0:
            break
        end = start + size
        token, length = ord(text[end]), size
    return token, length
