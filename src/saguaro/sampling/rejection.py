"""The paper's coupling: accept x with probability min(1, p/q), or else draw from max(p - q, 0).

The distribution is the target's, but the tokens for a seed depend on what was proposed.
"""

import math
from collections.abc import Sequence

import numpy as np

from saguaro.ops.backend import Backend, Draw, Logits
from saguaro.ops.noise import derive, uniform
from saguaro.sampling import saguaro_sampling
from saguaro.sampling.coupling import Drafted, Guess, Site, Sparse, ranked_guess
from saguaro.sampling.state import SamplerState, Stream, prepare, rows_of

# The draft samples among this many top tokens, so that q is small enough to travel whole.
SUPPORT = 64


class Rejection:
    def __init__(self, saguaro_c: float = 1.0) -> None:
        self._c = saguaro_c

    def guess(self, backend: Backend, logits: Logits, sites: Sequence[Site], candidates: int) -> list[Guess | None]:
        draws = prepare(backend, logits, [site.state for site in sites])
        count = max(candidates, SUPPORT) if any(draw.temperature for draw in draws) else candidates
        ranking = backend.draw(logits, [Draw(0.0, -math.inf, 0)] * len(draws), count)
        guesses = []
        for site, draw, tokens, scores in zip(sites, draws, *ranking, strict=True):
            guess = ranked_guess(int(tokens[0]), tokens[:candidates].tolist(), scores[:candidates].tolist())
            if guess is not None and draw.temperature:
                kept = scores[(scores >= draw.floor) & (tokens >= 0)][:SUPPORT].astype(np.float64)
                q = saguaro_sampling.reshape(np.exp((kept - kept[0]) / draw.temperature), site.fan_out, self._c)
                # A position may be drafted again in a later round. Fresh randomness keeps that draw
                # independent of whatever the first one led to, such as a hit or a miss.
                point = uniform(derive(site.state.key(Stream.DRAFT), site.origin))
                reached = q.cumsum()
                guess.token = int(tokens[reached.searchsorted(point * reached[-1])])
                guess.q = Sparse(tokens[: len(q)].tolist(), q.tolist())
            guesses.append(guess)
        return guesses

    def decide(
        self, backend: Backend, logits: Logits, states: Sequence[SamplerState], drafted: Sequence[Drafted | None]
    ) -> list[int]:
        draws = prepare(backend, logits, states)
        tested = {row: one for row, one in enumerate(drafted) if one is not None and draws[row].temperature}
        # One more than q has tokens, so that the best token outside q is among them.
        count = 1 + max((len(one.q.tokens) if one.q else 1 for one in tested.values()), default=0)
        ranking = backend.draw(logits, draws, count)
        chosen: list[int] = ranking.tokens[:, 0].tolist()
        if not tested:
            return chosen
        totals = backend.normalizers(rows_of(logits, list(tested)), [draws[row][:2] for row in tested])
        for (row, (token, sparse)), total in zip(tested.items(), totals, strict=True):
            if chosen[row] < 0:
                continue
            q = dict(zip(sparse.tokens, sparse.probabilities, strict=True)) if sparse else {token: 1.0}
            temperature, floor, _ = draws[row]
            own = zip(q, logits[row, list(q)].tolist(), strict=True)
            p = {other: math.exp((logit - total) / temperature) if logit >= floor else 0.0 for other, logit in own}
            if uniform(states[row].key(Stream.ACCEPTANCE)) * q[token] < p[token]:
                chosen[row] = token
            else:
                ranked = zip(ranking.tokens[row].tolist(), ranking.scores[row].tolist(), strict=True)
                chosen[row] = _residual_draw(dict(ranked), p, q, temperature, chosen[row])
        return chosen


def _residual_draw(
    noised: dict[int, float], p: dict[int, float], q: dict[int, float], temperature: float, best: int
) -> int:
    """The Gumbel argmax under p (1 - q/p), from the best scores under p. `best` serves if p and q round alike."""
    scores = {
        token: score + (temperature * math.log1p(-q[token] / p[token]) if token in q else 0.0)
        for token, score in noised.items()
        if token >= 0 and (token not in q or q[token] < p[token])
    }
    return max(scores, key=scores.__getitem__, default=best)
