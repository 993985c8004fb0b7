"""Steers speculation: who is drafted for, how large a proposal may be, the cache's budget and the backup.

All of it follows from one set of estimates, through the forecast that `saguaro plan` prints.
"""

import math
from collections.abc import Sequence as Many
from dataclasses import replace
from typing import NamedTuple

from saguaro.engine.estimates import Estimates
from saguaro.engine.pausing import Pausing
from saguaro.engine.record import Round
from saguaro.engine.sequence import Sequence
from saguaro.speculation.messages import DraftParams
from saguaro.theory.estimates import RunningMean
from saguaro.theory.forecast import Costs, Recipe, tokens_per_second
from saguaro.theory.search import MOST_BUDGET, MOST_DEPTH, Freedom, best_recipe
from saguaro.theory.trees import Shape

# A decision holds for this many rounds, or for fewer while the estimates are young.
_REVIEW_ROUNDS = 48
# The forecast is for the usual round. In one where the draft is unsure, a larger tree may pay.
_ROOM_FACTOR = 1.5
# The budget grows no faster than draft steps of its size are timed.
_GROWTH = 2
# A fixed depth is drafted whatever the clock says. A step that overruns costs far more than a few more
# outcomes gain, so the budget leaves room for this much jitter even while the machine is quiet.
_LEAST_JITTER = 0.1


class Decision(NamedTuple):
    nodes: int  # of the usual proposal
    params: DraftParams
    made_at: int  # the round


class Policy:
    def __init__(self, probed: Costs | None = None, may_pause: bool = False) -> None:
        self.estimates = Estimates(probed)
        self._pausing = Pausing() if may_pause else None
        self._decisions: dict[tuple[int, Shape], Decision] = {}
        self._decision: Decision | None = None
        # Of a plain round with the draft's cores, against one without.
        self._time_with_spare_cores = RunningMean(1.0, weight=0, memory=16)

    @property
    def is_paused(self) -> bool:
        return self._pausing is not None and self._pausing.is_paused

    def speculating(self, running: Many[Sequence]) -> Many[Sequence]:
        """Those to draft for. After a pause a few go first, so that a useless draft reads few prompts."""
        if self.is_paused:
            return []
        able = [sequence for sequence in running if sequence.shape.depth]
        if self._pausing is not None and self._pausing.is_on_trial:
            return able[: max(1, len(able) // 4)]
        return able

    def decide(self, running: Many[Sequence], freedom: Freedom) -> None:
        """Settles the coming round."""
        drafted = self.speculating(running)
        if drafted:  # requests seldom differ in shape, so the first stands for all
            self._decision = self._decision_for(len(running), drafted[0].shape, freedom)

    def most_nodes(self, sequence: Sequence) -> int:
        if sequence.shape.fixed_size:
            return sequence.shape.nodes
        usual = self._decision.nodes if self._decision else 0
        return min(sequence.shape.nodes, max(MOST_DEPTH, round(_ROOM_FACTOR * usual)))

    def draft_params(self) -> DraftParams:
        """What the speculator is told."""
        return self._decision.params if self._decision else DraftParams()

    def observe(self, round: Round) -> None:
        self.estimates.observe(round)
        if self._pausing is None:
            return
        batch = len(round.sequences)
        plain_s, usual_s = self.estimates.verify_s(batch), self.estimates.verify_s(round.rows)
        if plain_s is None or usual_s is None:
            return
        is_decoding = batch and not round.prefill_rows
        if self._pausing.is_paused:
            if is_decoding and round.had_spare_cores:
                self._time_with_spare_cores.add(round.verify_s / plain_s)
            self._pausing.wait(1 if is_decoding else max(1.0, round.verify_s / plain_s))
        elif is_decoding:
            # This very pass shows best how fast the machine is just now.
            plain_s *= self._time_with_spare_cores.value * round.verify_s / usual_s
            reading_s = sum(step.seconds for step in round.draft_steps if step.kind == "prefill")
            spent_s = round.verified_s - min(round.proposed_s, round.asked_s + reading_s)
            self._pausing.judge(round.tokens / batch - spent_s / plain_s, reading_s / plain_s)

    def _decision_for(self, batch: int, shape: Shape, freedom: Freedom) -> Decision | None:
        # Batches of about one size share a decision, since sequences come and go all the time.
        key = (round(2 * math.log2(batch)), shape)
        estimates, known = self.estimates, self._decisions.get(key)
        if known is not None and estimates.rounds - known.made_at <= min(_REVIEW_ROUNDS, known.made_at // 2):
            return known
        costs, rates = estimates.refit(), estimates.rates()
        if costs is None:
            return None
        if shape.fixed_depth:
            costs = replace(costs, jitter=max(costs.jitter, _LEAST_JITTER))
        rows_each = batch * (shape.width if shape.fixed_depth else 1)
        most_budget = min(MOST_BUDGET, max(DraftParams().budget, _GROWTH * estimates.largest_step // rows_each))
        recipe = best_recipe(freedom, shape, batch, costs, rates, most_budget)
        # Time is worth what the faster of drafting and plain decoding makes of it.
        speed = max(float(tokens_per_second(one, costs, rates)) for one in (recipe, Recipe("ar", batch)))
        params = DraftParams(
            verify_s=costs.verify_s.points,
            draft_s=costs.draft_s.points,
            pick_s=costs.pick_s.points if costs.pick_s else {},
            overhead_s=float(costs.overhead_s(batch)),
            tokens_per_s=speed,
            acceptance=rates.acceptance,
            budget=recipe.budget,
            backup=recipe.backup or "draft",
        )
        self._decisions[key] = Decision(recipe.tree_nodes, params, estimates.rounds)
        return self._decisions[key]
