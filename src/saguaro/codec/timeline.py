"""What the page draws of a round: where each token came from, and what verifier and speculator did when."""

import itertools
from typing import Any

from saguaro.engine.sequence import Sequence
from saguaro.engine.stepper import Update

# By whether the round's proposal was in the speculation cache. In `sd` there is none.
_ORIGINS = {True: "hit", False: "miss", None: "drafted"}


def token_starts(sequence: Sequence, update: Update) -> list[int]:
    """Where each of an update's tokens starts in the text. An end token has no text."""
    starts = sequence.transcript.starts[update.tokens.start : update.tokens.stop]
    return starts + [update.text_start + len(update.text)] * (len(update.tokens) - len(starts))


def timeline(sequence: Sequence, update: Update) -> dict[str, Any]:
    round = update.round
    assert round is not None
    own = next((one for one in round.sequences if one.sequence == sequence.number), None)
    later_starts = [max(0, start - update.text_start) for start in token_starts(sequence, update)[1:]]
    spans = itertools.pairwise([0, *later_starts, len(update.text)])
    origins = [_ORIGINS[own.hit]] * own.accepted if own else []
    return {
        "tokens": [
            {"text": update.text[start:end], "origin": origin}
            for (start, end), origin in zip(spans, [*origins, "bonus"], strict=False)
        ],
        "hit": own and own.hit,
        "verifier": [
            ["wait", round.asked_s, round.proposed_s],
            ["verify" if own else "prefill", round.proposed_s, round.verified_s],
        ],
        "speculator": [[step.kind, step.start_s, step.end_s] for step in round.draft_steps],
    }
