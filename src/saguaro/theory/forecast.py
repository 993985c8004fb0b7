"""This engine's speed, from latencies and rates.

It is Theorem 7 with two things that the engine adds: a pass costs more with more rows, and drafting
ahead is interrupted when the outcome arrives. Where rows are free and the draft fits inside a
verification, the two agree.
"""

import math
from dataclasses import dataclass

from saguaro.theory.estimates import Curve
from saguaro.theory.fan_out import geometric_shares, length_probabilities
from saguaro.theory.speedup import long_run_hit_rate, tokens_per_round

BACKUPS = ("draft", "ngram", "none")


@dataclass(frozen=True)
class Costs:
    verify_s: Curve
    draft_s: Curve  # one step
    overhead_s: float = 0.0  # of a round, outside both


@dataclass(frozen=True)
class Rates:
    acceptance: float
    hit_rate: float  # after a primary round, at this lookahead and budget
    lookahead: int
    budget: int
    power: float = 0.5  # r: misses fall as the fan-out to the power of -r
    ngram_acceptance: float = 0.2

    def hit_rate_at(self, lookahead: int, budget: int, acceptance: float) -> float:
        """Scales the known miss rate as geometric fan-out would."""
        known = self._misses(self.lookahead, self.budget, self.acceptance)
        return max(0.0, 1 - (1 - self.hit_rate) * self._misses(lookahead, budget, acceptance) / known)

    def _misses(self, lookahead: int, budget: int, acceptance: float) -> float:
        shares = geometric_shares(budget, lookahead, acceptance, self.power)
        chances = length_probabilities(acceptance, lookahead)
        return sum(chance * share**-self.power for chance, share in zip(chances, shares, strict=True) if chance)


@dataclass(frozen=True)
class Recipe:
    mode: str
    batch: int = 1
    lookahead: int = 0
    budget: int = 0
    backup: str = ""


@dataclass(frozen=True)
class RoundKind:
    """A sequence's round after a hit, or after a miss."""

    length: int
    acceptance: float
    hit_rate: float

    @property
    def tokens(self) -> float:
        return tokens_per_round(self.acceptance, self.length)


def round_kinds(recipe: Recipe, rates: Rates) -> tuple[RoundKind, RoundKind]:
    def kind(length: int, acceptance: float) -> RoundKind:
        return RoundKind(length, acceptance, rates.hit_rate_at(length, recipe.budget, acceptance))

    primary = kind(recipe.lookahead, rates.acceptance)
    if recipe.backup == "draft":
        return primary, primary
    return primary, kind(recipe.lookahead if recipe.backup == "ngram" else 0, rates.ngram_acceptance)


def tokens_per_second(recipe: Recipe, costs: Costs, rates: Rates) -> float:
    """Of the whole batch."""
    batch, lookahead = recipe.batch, recipe.lookahead
    if recipe.mode != "ssd":
        round_s = costs.verify_s(batch * (lookahead + 1)) + lookahead * costs.draft_s(batch) + costs.overhead_s
        return batch * tokens_per_round(rates.acceptance, lookahead) / round_s
    hit, miss = round_kinds(recipe, rates)
    hits = long_run_hit_rate(hit.hit_rate, miss.hit_rate)
    tokens = batch * (hits * hit.tokens + (1 - hits) * miss.tokens)
    chances = [math.comb(batch, n) * (1 - hits) ** n * hits ** (batch - n) for n in range(batch + 1)]
    finishing_s = [
        sum(chance * _finishing_s(recipe, costs, done, missed) for missed, chance in enumerate(chances))
        for done in range(lookahead + 1)
    ]
    round_s = costs.overhead_s
    for missed, chance in enumerate(chances):
        verify_s = costs.verify_s((batch - missed) * (hit.length + 1) + missed * (miss.length + 1))
        # The speculator scores the last position, then steps all branches until it hears the outcome.
        scoring_s, ahead_s = costs.draft_s(batch), costs.draft_s(batch * recipe.budget)
        done = min(lookahead, max(0, math.ceil((verify_s - scoring_s) / ahead_s)))
        round_s += chance * (max(verify_s, scoring_s + done * ahead_s) + finishing_s[done])
    return tokens / round_s


def _finishing_s(recipe: Recipe, costs: Costs, done: int, missed: int) -> float:
    """Hits lack the last steps. Under the slow backup, misses run beside them and then go on alone."""
    slow = missed if recipe.backup == "draft" else 0
    steps = ((recipe.lookahead - done, recipe.batch - missed + slow), (done, slow))
    return sum(count * costs.draft_s(rows) for count, rows in steps if rows)


def best_recipe(mode: str, batch: int, costs: Costs, rates: Rates, most_lookahead: int = 12) -> Recipe:
    """The smallest lookahead and budget among the fastest."""
    lookaheads = range(1, most_lookahead + 1)
    recipes = {
        "ar": [Recipe(mode, batch)],
        "sd": [Recipe(mode, batch, k) for k in lookaheads],
        "ssd": [Recipe(mode, batch, k, b, backup) for k in lookaheads for b in (2, 4, 8, 16, 32) for backup in BACKUPS],
    }[mode]
    return max(recipes, key=lambda recipe: tokens_per_second(recipe, costs, rates))
