"""The fallback rule (Theorem 17): who drafts after a miss.

The *slow backup* is the primary drafter itself. It drafts well, but the whole batch waits for any one miss. A *fast
backup*, such as n-grams, takes no time and drafts worse. The slow one wins below a critical batch size, b*, and the
fast one from there on. The policy finds which side it is on by forecasting both (policy/search.py), and names the
winner in `DraftParams.backup`. benchmarks/paper/formulas.py has b*, against which that choice is tested.
"""

import numpy as np

from saguaro.arrays import Flags
from saguaro.speculation.config import DraftParams, SearchSpace


def waits_for_primary(is_hit: Flags, has_fixed_depth: Flags, allowed: SearchSpace, chosen: DraftParams) -> Flags:
    """For each outcome, whether the verifier waits while the primary drafts. A fast backup gets the other misses."""
    if "draft" not in allowed.backups:
        # The user named a fast backup. The primary only finishes the hits.
        return is_hit
    if allowed.backups == ("draft",) or chosen.backup == "draft":
        # The user named the slow backup, or the batch is smaller than b*.
        return np.ones_like(is_hit)
    # Waiting does not pay. Even a hit goes out as far as it has grown, unless its depth is fixed.
    return is_hit & has_fixed_depth
