"""The paper's coupling: accept x with probability min(1, p/q), or else draw from max(p - q, 0).

The distribution is the target's, but the tokens for a seed depend on what was proposed. The test
holds for one drafted token after a position, so proposals are chains.
"""

import math
from collections.abc import Mapping

import numpy as np

from saguaro.ops.backend import Draws, Logits, Ranking, SamplingBackend
from saguaro.ops.noise import derive, uniform
from saguaro.sampling import saguaro_sampling
from saguaro.sampling.coupling import Candidates, Drafted, Proposing, Sparse
from saguaro.sampling.metadata import SamplingMetadata, process_logits, rows_of
from saguaro.sampling.state import Stream

# The draft samples among this many top tokens, so that q is small enough to travel whole.
SUPPORT = 64


class Rejection:
    allows_trees = False

    def __init__(self, saguaro_c: float = 1.0) -> None:
        self._c = saguaro_c

    def draft(
        self,
        backend: SamplingBackend,
        logits: Logits,
        metadata: SamplingMetadata,
        num_candidates: int,
        proposing: Proposing | None,
    ) -> Candidates:
        draws = process_logits(backend, logits, metadata)
        if proposing is None:
            return Candidates(
                *backend.draw(logits, Draws.greedy(len(logits)), num_candidates), np.full(len(logits), None)
            )
        count = max(num_candidates, SUPPORT) if draws.temperatures.any() else num_candidates
        tokens, scores = backend.draw(logits, Draws.greedy(len(logits)), count)
        floors = draws.floors.tolist()
        choices = tokens[:, 0].copy()
        distributions = np.full(len(logits), None)
        for row in np.flatnonzero((draws.temperatures > 0) & (choices >= 0)).tolist():
            level = int(proposing.levels[row])
            fan_outs = proposing.fan_outs[metadata.seq_indices[row]]
            fan_out = fan_outs[level] if level < len(fan_outs) else 0
            is_allowed = (scores[row] >= floors[row]) & (tokens[row] >= 0)
            kept = scores[row][is_allowed][:SUPPORT].astype(np.float64)
            weights = np.exp((kept - kept[0]) / draws.temperatures[row])
            q = saguaro_sampling.reshape(weights, fan_out, self._c)
            # A position may be drafted again in a later round. Keying the draw by where the proposal starts
            # keeps it independent of whatever the first one led to, such as a hit or a miss.
            point = uniform(derive(metadata.key(row, Stream.DRAFT), metadata.position(row) - level))
            reached = q.cumsum()
            choices[row] = tokens[row, reached.searchsorted(point * reached[-1])]
            distributions[row] = Sparse(tokens[row, : len(q)].tolist(), q.tolist())
        candidates = Candidates.choosing(choices, Ranking(tokens, scores))
        return Candidates(candidates.tokens[:, :num_candidates], candidates.scores[:, :num_candidates], distributions)

    def decide(
        self, backend: SamplingBackend, logits: Logits, metadata: SamplingMetadata, drafted: Mapping[int, Drafted]
    ) -> list[int]:
        draws = process_logits(backend, logits, metadata)
        cutoffs = list(zip(draws.temperatures.tolist(), draws.floors.tolist(), strict=True))
        tested = {row: one for row, one in drafted.items() if draws.temperatures[row]}
        # It ranks one token more than any q has, so that the best token outside q is among them.
        q_sizes = [len(one.q.tokens) if one.q else 1 for one in tested.values()]
        count = 1 + max(q_sizes, default=0)
        ranking = backend.draw(logits, draws, count)
        chosen: list[int] = ranking.tokens[:, 0].tolist()
        if not tested:
            return chosen
        totals = backend.normalizers(rows_of(logits, list(tested)), [cutoffs[row] for row in tested])
        for (row, (token, sparse)), total in zip(tested.items(), totals, strict=True):
            if chosen[row] < 0:
                continue
            q = dict(zip(sparse.tokens, sparse.probabilities, strict=True)) if sparse else {token: 1.0}
            temperature, floor = cutoffs[row]
            own = zip(q, logits[row, list(q)].tolist(), strict=True)
            p = {other: math.exp((logit - total) / temperature) if logit >= floor else 0.0 for other, logit in own}
            if uniform(metadata.key(row, Stream.ACCEPTANCE)) * q[token] < p[token]:
                chosen[row] = token
            else:
                ranked = zip(ranking.tokens[row].tolist(), ranking.scores[row].tolist(), strict=True)
                chosen[row] = _residual_draw(dict(ranked), p, q, temperature, chosen[row])
        return chosen


def _residual_draw(
    noised: dict[int, float], p: dict[int, float], q: dict[int, float], temperature: float, best: int
) -> int:
    """Draws from the residual max(p - q, 0). `noised` has the best tokens' scores under p, with Gumbel noise.

    The residual is p (1 - q/p), so adding the logarithm of the second factor to each score makes the argmax a draw
    from it. If p and q are equal after rounding, nothing is left, and `best` is returned.
    """
    scores = {}
    for token, score in noised.items():
        if token < 0:
            continue
        if token not in q:
            scores[token] = score
        elif q[token] < p[token]:
            scores[token] = score + temperature * math.log1p(-q[token] / p[token])
    return max(scores, key=scores.__getitem__, default=best)
