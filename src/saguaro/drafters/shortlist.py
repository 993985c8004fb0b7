"""The tokens whose logits a draft computes: the frequent ones, and those in the context.

A small model's output matrix is a fifth of its weights or more. Vocabularies list tokens about in order of frequency,
so the frequent ones are simply the first.
"""

import math

import numpy as np

from saguaro.arrays import Flags
from saguaro.kv.batch import SHORTLIST_RUN
from saguaro.theory.curves import RunningMean

# The frequent tokens are this share of the vocabulary, and at least this many.
FREQUENT_SHARE, MIN_FREQUENT = 0.2, 24576
# While a larger share of a text's new tokens is not on its list, as in another script, all logits are computed.
MAX_MISSES = 0.06


class Shortlist:
    """One sequence's."""

    def __init__(self, vocab: int) -> None:
        frequent = max(MIN_FREQUENT, FREQUENT_SHARE * vocab)
        self._is_listed: Flags = np.arange(math.ceil(vocab / SHORTLIST_RUN)) < frequent / SHORTLIST_RUN
        self._seen = 0  # tokens of the text
        self._misses = RunningMean(0.0, weight=32, memory=128)

    def follow(self, text: list[int]) -> Flags | None:
        """Takes in what the text has gained. Returns a batch's `shortlist`, or None for the whole vocabulary."""
        for token in text[self._seen :]:
            run = min(token // SHORTLIST_RUN, len(self._is_listed) - 1)
            # A prompt brings the list its first rare tokens, which says nothing of the reply.
            if self._seen:
                self._misses.add(not self._is_listed[run])
            self._is_listed[run] = True
        self._seen = len(text)
        return self._is_listed if self._misses.value <= MAX_MISSES else None
