"""Geometric fan-out (Theorem 12): how to spread a budget of cached outcomes over accepted lengths.

A round accepts k of K tokens with probability a^k (1 - a), or a^K for all of them. Caching F bonus
tokens there misses with probability F^-r.
"""

import heapq


def length_probabilities(acceptance: float, lookahead: int) -> list[float]:
    return [acceptance**k * (1 - acceptance) for k in range(lookahead)] + [acceptance**lookahead]


def geometric_shares(budget: float, lookahead: int, acceptance: float, power: float) -> list[float]:
    """The theorem: F_k is F_0 a^(k/(1+r)), and the last has a further factor (1-a)^(-1/(1+r))."""
    weights = [p ** (1 / (1 + power)) for p in length_probabilities(acceptance, lookahead)]
    return [budget * weight / sum(weights) for weight in weights]


def geometric_fan_out(budget: int, lookahead: int, acceptance: float, power: float) -> list[int]:
    """The best whole numbers, which rounding the theorem's shares does not always give.

    The law holds from F = 1, so each length first gets one, the likeliest first. Gains then
    diminish, which makes it optimal to give each further outcome to the length that gains most.
    """
    probs = length_probabilities(acceptance, lookahead)
    likeliest = sorted(range(lookahead + 1), key=lambda k: -probs[k])[:budget]
    counts = [int(k in likeliest) for k in range(lookahead + 1)]

    def loss(k: int) -> tuple[float, int]:
        return probs[k] * ((counts[k] + 1) ** -power - counts[k] ** -power), k

    heap = sorted(map(loss, likeliest))
    for _ in range(budget - len(likeliest)):
        k = heap[0][1]
        counts[k] += 1
        heapq.heapreplace(heap, loss(k))
    return counts
