"""Tells the speculator of new sequences, only so much in a round that the others are not held up."""

from collections.abc import Iterator
from collections.abc import Sequence as Many

from saguaro.engine.sequence import Sequence
from saguaro.speculation.messages import Open

# Tokens, biases and characters of grammars in one round's messages. Each takes well under a microsecond.
MOST_ENTRIES = 1 << 16


def due_openings(unopened: Many[Sequence]) -> Iterator[tuple[Sequence, Open]]:
    """The oldest, and whichever others fit. The rest go without proposals until a later round."""
    left = MOST_ENTRIES
    for index, sequence in enumerate(unopened):
        rules = sequence.sampler.rules
        entries = len(sequence.tokens) + len(rules.logit_bias) + len(rules.end_ids) + len(rules.grammar or "")
        if index == 0 or entries <= left:
            left -= min(entries, MOST_ENTRIES // 2) if index == 0 else entries
            output = sequence.tokens[len(sequence.prompt) : sequence.reported]
            yield sequence, Open(sequence.number, sequence.prompt, output, rules, sequence.shape)
