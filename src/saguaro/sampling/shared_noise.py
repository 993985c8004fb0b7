"""The Gumbel coupling (Daliri, Musco and Suresh, arXiv 2408.07978).

Both models take the argmax of their logits under the same noise. The target never looks at the
proposal, so the text depends on the seed alone.
"""

import math
from collections.abc import Sequence

from saguaro.ops.backend import Backend, Logits
from saguaro.sampling.coupling import Drafted, Guess, Site, ranked_guess
from saguaro.sampling.state import SamplerState, prepare


class SharedNoise:
    def guess(self, backend: Backend, logits: Logits, sites: Sequence[Site], candidates: int) -> list[Guess | None]:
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
        logits: Logits,
        states: Sequence[SamplerState],
        drafted: Sequence[Drafted | None],
    ) -> list[int]:
        tokens: list[int] = backend.draw(logits, prepare(backend, logits, states), 1).tokens[:, 0].tolist()
        return tokens
