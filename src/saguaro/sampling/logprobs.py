"""The target's raw log-probabilities, for callers that ask for them."""

import math

from saguaro.ops.backend import Draws, Logits, SamplingBackend
from saguaro.sampling.metadata import rows_of

# OpenAI's stand-in for minus infinity, which JSON cannot hold.
FLOOR = -9999.0

# For each token of interest: its log-probability, and its rank from 1.
Scored = dict[int, tuple[float, int]]


def score(backend: SamplingBackend, logits: Logits, rows: list[int], tokens: list[int], top: int) -> list[Scored]:
    """For each of these rows, its own token and then the `top` likeliest."""
    if not tokens:
        return []
    logits = rows_of(logits, rows)
    totals = backend.normalizers(logits, [(1.0, -math.inf)] * len(tokens))
    ranking = backend.draw(logits, Draws.greedy(len(tokens)), max(top, 1))
    scored = []
    for row, (token, total) in enumerate(zip(tokens, totals, strict=True)):
        best = enumerate(zip(ranking.tokens[row].tolist(), ranking.scores[row].tolist(), strict=True), 1)
        known = {other: (logit, rank) for rank, (other, logit) in best if other >= 0}
        own = known.get(token)
        if own is None:
            own = float(logits[row, token]), 1 + int((logits[row] > logits[row, token]).sum())
        listed = {token: own, **known} if top else {token: own}
        scored.append({other: (max(FLOOR, logit - total), rank) for other, (logit, rank) in listed.items()})
    return scored
