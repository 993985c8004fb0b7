"""Limits how much the speculator is told of new sequences in one round, so that the running ones are not held up."""

from collections.abc import Iterator
from collections.abc import Sequence as Many

from saguaro.engine.sequence import Sequence
from saguaro.speculation.messages import Open

# Tokens, biases and characters of grammars in one round's messages. Each takes well under a microsecond.
MAX_ENTRIES = 1 << 16


def due_openings(unopened: Many[Sequence]) -> Iterator[tuple[Sequence, Open]]:
    """The sequences to open now: the oldest, and whichever others fit. The rest decode plainly until their turn."""
    left = MAX_ENTRIES
    for index, sequence in enumerate(unopened):
        sampling_params = sequence.sampler.sampling_params
        parts = (
            sequence.tokens,
            sampling_params.logit_bias,
            sampling_params.end_ids,
            sampling_params.suppressed_ids,
            sampling_params.grammar or "",
        )
        entries = sum(map(len, parts))
        if index == 0:
            # The oldest goes whatever its size, and always leaves half of the allowance to the others.
            left -= min(entries, MAX_ENTRIES // 2)
        elif entries <= left:
            left -= entries
        else:
            continue
        output = sequence.tokens[len(sequence.prompt) : sequence.reported]
        images = sequence.images.extents if sequence.images else []
        salt = sequence.table.salt
        yield (
            sequence,
            Open(sequence.number, sequence.prompt, output, sampling_params, sequence.tree_config, salt, images),
        )
