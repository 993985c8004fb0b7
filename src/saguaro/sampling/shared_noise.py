"""The Gumbel coupling (Daliri, Musco and Suresh, arXiv 2408.07978).

Both models take the argmax of their logits under the same noise. The target never looks at the
proposal, so the text depends on the seed alone.
"""

import math
from collections.abc import Sequence

import torch

from saguaro.ops.backend import Backend
from saguaro.sampling.coupling import Drafted, Guess, Site
from saguaro.sampling.state import SamplerState, prepare


class SharedNoise:
    def guess(
        self, backend: Backend, logits: torch.Tensor, sites: Sequence[Site], candidates: int
    ) -> list[Guess | None]:
        draws = prepare(backend, logits, [site.state for site in sites])
        # The target's filters keep other tokens than the draft's, so candidates are ranked unfiltered.
        unfiltered = [draw if draw.floor == -math.inf else draw._replace(floor=-math.inf) for draw in draws]
        ranking = backend.draw(logits, unfiltered, candidates)
        chosen = ranking if unfiltered == draws else backend.draw(logits, draws, 1)
        rows = zip(chosen.tokens[:, 0].tolist(), ranking.tokens.tolist(), ranking.scores.tolist(), strict=True)
        return [ranked_guess(*row) for row in rows]

    def decide(
        self,
        backend: Backend,
        logits: torch.Tensor,
        states: Sequence[SamplerState],
        drafted: Sequence[Drafted | None],
    ) -> list[int]:
        tokens: list[int] = backend.draw(logits, prepare(backend, logits, states), 1).tokens[:, 0].tolist()
        return tokens


def ranked_guess(token: int, candidates: list[int], scores: list[float]) -> Guess | None:
    """A guess from one row of a Ranking, without its empty places."""
    if token < 0:
        return None
    count = candidates.index(-1) if candidates[-1] < 0 else len(candidates)
    return Guess(token, candidates[:count], scores[:count])
