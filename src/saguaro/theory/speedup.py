"""The paper's speedups over plain decoding (Theorem 7). Times are in units of one verification."""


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
