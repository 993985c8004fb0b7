"""The fallback rule (Theorem 17): the batch size from which a fast backup beats the slow, accurate one."""

import math


def critical_batch_size(hit_rate: float, draft_time: float, slow_tokens: float, fast_tokens: float) -> float:
    """b*, where slow_tokens / (1 + (1 - h^b) T_p) falls to fast_tokens.

    The tokens are those of an average round under each backup. `draft_time` is T_p, in verifications.
    """
    if draft_time <= 0 or hit_rate >= 1:
        return math.inf
    all_hit = 1 + (1 - slow_tokens / fast_tokens) / draft_time
    if all_hit <= 0:
        return math.inf  # waiting every round still costs less than the fast backup's poor drafts
    if all_hit >= 1 or hit_rate <= 0:
        return 0.0
    return math.log(all_hit) / math.log(hit_rate)
