"""A draft model that skims a long prompt. What is copied from the part that it skips, n-grams draft."""

from saguaro.drafters.model import ModelDrafter
from saguaro.drafters.translating import TranslatingDrafter
from saguaro.runtime.runner import Runner
from saguaro.speculation.trees import DraftSequence

# Of a long prompt, the model reads this many tokens of the start, and at least this many of the end.
READ_FIRST, READ_LAST = 128, 512
# What it skips is a multiple of this, so that the turns of a chat mostly share their cached prefix.
SKIP_STEP = 1024


def _skimmed(prompt: list[int]) -> list[int]:
    middle = max(0, len(prompt) - READ_FIRST - READ_LAST)
    return prompt[:READ_FIRST] + prompt[READ_FIRST + middle // SKIP_STEP * SKIP_STEP :]


class SkimmingDrafter(ModelDrafter[Runner]):
    """With the target's tokenizer."""

    def _prompt_to_read(self, sequence: DraftSequence) -> list[int]:
        return _skimmed(super()._prompt_to_read(sequence))


class SkimmingTranslatingDrafter(TranslatingDrafter):
    """With another."""

    def _prompt_to_read(self, sequence: DraftSequence) -> list[int]:
        return _skimmed(super()._prompt_to_read(sequence))
