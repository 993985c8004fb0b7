"""Skips a draft model's step wherever the text is plainly repeating itself."""

import itertools

from saguaro.arrays import Ints
from saguaro.drafters import ngram
from saguaro.drafters.forest import Forest
from saguaro.drafters.model import ModelDrafter
from saguaro.sampling.coupling import Guesses

# From this length on, a copied token is right about as often as a small model's.
SURE_MATCH = 5


class ShortcutDrafter(ModelDrafter):
    """For drafting in turns. A copied token has no rivals, which planning ahead would need."""

    def guess(self, forest: Forest, nodes: Ints, proposing: bool) -> Guesses:
        # A step that one node needs costs the others little, and the model is the better guesser.
        sure = list(itertools.takewhile(lambda match: match[1] >= SURE_MATCH, ngram.matches(forest, nodes)))
        if len(sure) == len(nodes):
            return ngram.as_guesses(forest, sure)
        return super().guess(forest, nodes, proposing)
