"""The Gumbel coupling (Daliri, Musco and Suresh, arXiv 2408.07978).

Both models take the argmax of their logits under the same noise. The target never looks at the
proposal, so the text depends on the seed alone.
"""

from collections.abc import Mapping

import numpy as np

from saguaro.ops.backend import Logits, SamplingBackend
from saguaro.sampling.coupling import Candidates, Drafted, Proposing
from saguaro.sampling.metadata import SamplingMetadata, process_logits


class SharedNoise:
    allows_trees = True

    def draft(
        self,
        backend: SamplingBackend,
        logits: Logits,
        metadata: SamplingMetadata,
        num_candidates: int,
        proposing: Proposing | None,
    ) -> Candidates:
        draws = process_logits(backend, logits, metadata)
        if not any(sampler.sampling_params.filters for sampler in metadata.samplers):
            return Candidates(*backend.draw(logits, draws, num_candidates), np.full(len(logits), None))
        # The target's filters keep other tokens than the draft's, so candidates are ranked unfiltered.
        return Candidates.choosing(*backend.draw_and_rank(logits, draws, num_candidates))

    def decide(
        self, backend: SamplingBackend, logits: Logits, metadata: SamplingMetadata, drafted: Mapping[int, Drafted]
    ) -> list[int]:
        tokens: list[int] = backend.draw(logits, process_logits(backend, logits, metadata), 1).tokens[:, 0].tolist()
        return tokens
