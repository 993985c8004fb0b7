"""The paper's speedups (Theorem 7) and fallback rule (Theorem 17), to check the forecast and measurements against.

Times are in units of one verification.
"""

import math


def tokens_per_round(acceptance: float, lookahead: int) -> float:
    return sum(acceptance**k for k in range(lookahead + 1))


def long_run_hit_rate(after_primary: float, after_backup: float) -> float:
    """A hit leads to a primary round and a miss to a backup round: a chain with two states."""
    leaving = 1 + after_backup - after_primary
    return after_backup / leaving if leaving else 1.0


def sd_speedup(tokens: float, draft_time: float) -> float:
    return tokens / (1 + draft_time)


def ssd_speedup(
    hit_rate: float, hit_tokens: float, miss_tokens: float, primary_time: float, backup_time: float, batch: int = 1
) -> float:
    """A batch waits for the backup unless every one of its sequences hits."""
    tokens = hit_rate * hit_tokens + (1 - hit_rate) * miss_tokens
    all_hit = hit_rate**batch
    return tokens / (all_hit * max(1, primary_time) + (1 - all_hit) * (1 + backup_time))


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
