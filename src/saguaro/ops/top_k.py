"""Top-k within groups, for the draft trees. They lie in the host's memory, whichever back end runs the models."""

import numpy as np

from saguaro.arrays import Doubles, Flags, Ints
from saguaro.ops import _native


def top_k_by_group(scores: Doubles, groups: Ints, quotas: Ints) -> Flags:
    """Marks the best `quotas[g]` positive scores of each group g. Ties go to the lower index."""
    chosen = np.empty(len(scores), np.bool_)
    _native.choose(scores, groups, quotas, chosen)
    return chosen
