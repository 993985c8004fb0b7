"""Skips a draft model's step wherever the text is plainly repeating itself."""

import math

from saguaro.arrays import Ints
from saguaro.drafters.forest import Forest
from saguaro.drafters.model import ModelDrafter
from saguaro.drafters.ngram import NgramDrafter
from saguaro.sampling.coupling import Guesses

# From this length on, a copied token is right about as often as a small model's.
SURE_MATCH = 5


class ShortcutDrafter(ModelDrafter):
    """For drafting in turns. A copied token has no rivals, which planning ahead would need."""

    def guess(self, forest: Forest, nodes: Ints, proposing: bool) -> Guesses:
        # A step that one node needs costs the others little, and the model is the better guesser.
        for part in (nodes[:1], nodes):
            copied = NgramDrafter().guess(forest, part, proposing)
            if copied.scores[:, 0].min() < math.log(SURE_MATCH - 0.5):
                return super().guess(forest, nodes, proposing)
        return copied
