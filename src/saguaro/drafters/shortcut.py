"""A draft model that copies wherever the text is plainly repeating itself, and so can skim a long prompt."""

import itertools
from functools import cached_property

from saguaro.arrays import Ints
from saguaro.drafters import ngram
from saguaro.drafters.model import ModelDrafter
from saguaro.drafters.translating import TranslatingDrafter
from saguaro.runtime.runner import Runner
from saguaro.sampling.coupling import Candidates
from saguaro.speculation.drafter import NodeDrafter
from saguaro.speculation.trees import DraftTrees

# From this length on, a copied token is right about as often as a small model's.
SURE_MATCH = 5
# Of a long prompt, the model reads this many tokens of the start, and at least this many of the end.
READ_FIRST, READ_LAST = 128, 512
# What it skips is a multiple of this, so that the turns of a chat mostly share their cached prefix.
SKIP_STEP = 1024


class Shortcuts(NodeDrafter):
    """For drafting in turns. A copied token has no other candidates beside it, which planning ahead would need."""

    @cached_property
    def _ngrams(self) -> ngram.NgramDrafter:
        return ngram.NgramDrafter()

    def _stretch_to_skip(self, prompt: list[int]) -> range:
        middle = max(0, len(prompt) - READ_FIRST - READ_LAST)
        return range(READ_FIRST, READ_FIRST + middle // SKIP_STEP * SKIP_STEP)

    def candidates_after(self, trees: DraftTrees, nodes: Ints, proposing: bool) -> Candidates:
        # A step that one node needs costs the others little, and the model drafts better.
        sure = list(itertools.takewhile(lambda match: match[1] >= SURE_MATCH, self._ngrams.matches(trees, nodes)))
        if len(sure) == len(nodes):
            return ngram.as_candidates(trees, sure)
        return super().candidates_after(trees, nodes, proposing)


class ShortcutDrafter(Shortcuts, ModelDrafter[Runner]):
    """With the target's tokenizer."""


class ShortcutTranslatingDrafter(Shortcuts, TranslatingDrafter):
    """With another."""
