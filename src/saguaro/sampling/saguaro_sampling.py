"""Saguaro sampling (Definition 14): draft less often the tokens that will be cached as bonus tokens.

The residual max(p - q, 0) then has more of its mass on them. That raises the hit rate and lowers
the acceptance rate.
"""

import numpy as np
from numpy.typing import NDArray


def reshape(weights: NDArray[np.float64], fan_out: int, c: float) -> NDArray[np.float64]:
    """From weights in descending order, the distribution with its top `fan_out` multiplied by c."""
    scaled = np.concatenate([c * weights[:fan_out], weights[fan_out:]])
    if not scaled.any():  # c is 0, and no other token is left to draft
        scaled = weights
    return scaled / float(scaled.sum())
