"""Caches the likeliest outcomes of this very round, judged by the draft's own scores.

An outcome's probability is the chance that exactly its prefix is accepted, times that of its bonus token.
"""

import heapq
from collections import defaultdict

from saguaro.speculation.calibration import Acceptance, Bonus
from saguaro.speculation.planners.planner import Outcome, Planner, Speculation


class ProbabilityPlanner(Planner):
    def __init__(self) -> None:
        # Scores mean different things with and without noise, and for a backup's tokens.
        self._acceptance: defaultdict[tuple[bool, bool], Acceptance] = defaultdict(Acceptance)
        self._bonus: defaultdict[tuple[bool, bool], Bonus] = defaultdict(Bonus)

    def plan(self, speculation: Speculation, budget: int) -> list[Outcome]:
        acceptance = self._acceptance[speculation.sampled, speculation.from_backup]
        weighed: list[tuple[float, int, int]] = []
        reached = 1.0
        for k, guess in enumerate(speculation.guesses):
            onward = acceptance.chance(guess, speculation.tokens[k]) if k < len(speculation.tokens) else 0.0
            model, rivals = self._rivals(speculation, k)
            chances = zip(model.chances(list(rivals.values())), rivals, strict=False)
            weighed += [(reached * (1 - onward) * chance, k, token) for chance, token in chances]
            reached *= onward
        return [Outcome(k, token) for _, k, token in heapq.nlargest(budget, weighed)]

    def observe(self, speculation: Speculation, outcome: Outcome) -> None:
        acceptance = self._acceptance[speculation.sampled, speculation.from_backup]
        for k, token in enumerate(speculation.tokens[: outcome.accepted + 1]):
            acceptance.observe(speculation.guesses[k], token, k < outcome.accepted)
        model, rivals = self._rivals(speculation, outcome.accepted)
        model.observe(list(rivals.values()), [*rivals, outcome.bonus].index(outcome.bonus))

    def _rivals(self, speculation: Speculation, accepted: int) -> tuple[Bonus, dict[int, float]]:
        guess = speculation.guesses[accepted]
        scores = dict(zip(guess.candidates, guess.scores, strict=False))
        model = self._bonus[speculation.sampled, accepted == len(speculation.tokens)]
        return model, {token: scores.get(token, 0.0) for token in speculation.rivals(accepted)}
