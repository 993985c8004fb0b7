"""Skips a draft model's step wherever the text is plainly repeating itself."""

import math
from collections.abc import Sequence

from saguaro.drafters.drafter import Branch, Context, Drafter
from saguaro.drafters.ngram import NgramDrafter
from saguaro.sampling.coupling import Guess

# From this length on, a copied token is right about as often as a small model's.
SURE_MATCH = 5


class ShortcutDrafter(Drafter):
    """For drafting in turns. A copied token has no scores, which planning ahead would need."""

    def __init__(self, model: Drafter) -> None:
        self._model, self._ngram = model, NgramDrafter()

    def guess(self, branches: Sequence[Branch]) -> list[Guess | None]:
        copied = self._ngram.guess(branches)
        # A step that one branch needs costs the others little, and the model is the better guesser.
        if all(guess is not None and guess.scores[0] >= math.log(SURE_MATCH) for guess in copied):
            return copied
        return list(self._model.guess(branches))

    def open(self, context: Context) -> None:
        self._model.open(context)
        self._ngram.open(context)

    def close(self, context: Context) -> None:
        self._model.close(context)
        self._ngram.close(context)

    def adopt(self, branch: Branch) -> None:
        self._model.adopt(branch)
        self._ngram.adopt(branch)

    def held_pages(self) -> int:
        return self._model.held_pages()

    def backlog(self, context: Context) -> int:
        return self._model.backlog(context)

    def catch_up(self, context: Context, tokens: int) -> bool:
        return self._model.catch_up(context, tokens)
