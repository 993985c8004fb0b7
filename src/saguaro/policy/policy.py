"""Steers speculation: who is drafted for, how large a proposal may be, the cache's budget and the backup.

The policy observes every round, and keeps what it measures in estimates.py. Every few dozen rounds it hands those
estimates to the forecast that `saguaro plan` prints (policy/forecast.py), and takes the settings that are forecast to
be fastest. The scheduler gets the proposals' size from it, and the speculator gets the rest as `DraftParams`.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol, TypeVar

from saguaro.policy.estimates import Estimates
from saguaro.policy.forecast import Costs, SpeculationConfig, tokens_per_second
from saguaro.policy.pausing import Pausing
from saguaro.policy.search import MAX_DEPTH, best_config
from saguaro.rounds import Round
from saguaro.speculation.config import MAX_BUDGET, DraftParams, SearchSpace, TreeConfig
from saguaro.theory.curves import RunningMean

# A decision holds for this many rounds, or for fewer while the estimates rest on only a few.
_REVIEW_ROUNDS = 48
# The forecast sizes the usual proposal. One may be this much larger, since that can pay where the draft is unsure.
_TOKEN_BUDGET_FACTOR = 1.5
# The budget may ask for draft steps at most this many times as large as the largest that has been timed.
_BUDGET_GROWTH = 2
# A fixed depth is drafted whatever the clock says. A step that overruns costs far more than a few more
# outcomes gain, so the budget leaves room for this much jitter even while the machine is quiet.
_MIN_JITTER = 0.1


class HasTreeConfig(Protocol):
    """All that the policy needs to know of one of the engine's sequences."""

    @property
    def tree_config(self) -> TreeConfig: ...


_Running = TypeVar("_Running", bound=HasTreeConfig)


class Decision(NamedTuple):
    nodes: int  # of the usual proposal
    params: DraftParams
    made_at: int  # the number of rounds that had been observed by then


class Policy:
    def __init__(self, probed: Costs | None = None, may_pause: bool = False) -> None:
        self.estimates = Estimates(probed)
        self._pausing = Pausing() if may_pause else None
        self._decisions: dict[tuple[int, TreeConfig], Decision] = {}
        self._decision: Decision | None = None
        # The time of a plain round that also has the draft's cores, as a share of one that does not.
        self._time_with_spare_cores = RunningMean(1.0, weight=0, memory=16)

    @property
    def is_paused(self) -> bool:
        return self._pausing is not None and self._pausing.is_paused

    def speculating(self, running: Sequence[_Running]) -> Sequence[_Running]:
        """The sequences to draft for. After a pause only some are tried, so that a useless draft reads few prompts."""
        if self.is_paused:
            return []
        able = [sequence for sequence in running if sequence.tree_config.depth]
        if self._pausing is not None and self._pausing.is_on_trial:
            return able[: max(1, len(able) // 4)]
        return able

    def decide(self, running: Sequence[HasTreeConfig], search_space: SearchSpace) -> None:
        """Makes the decision that `max_nodes` and `draft_params` follow in the coming round."""
        drafted = self.speculating(running)
        if not drafted:
            return
        tree_config = drafted[0].tree_config  # requests seldom differ in this, so the first stands for all
        # Batches of about one size share a decision, since sequences come and go all the time.
        key = (round(2 * math.log2(len(running))), tree_config)
        decision = self._decisions.get(key)
        if decision is None or self._is_stale(decision):
            decision = self._new_decision(len(running), tree_config, search_space)
            if decision is not None:
                self._decisions[key] = decision
        self._decision = decision

    def max_nodes(self, sequence: HasTreeConfig) -> int:
        """The largest proposal that the sequence may get. The speculator may send a smaller one."""
        if sequence.tree_config.fixed_size:
            return sequence.tree_config.nodes
        usual = self._decision.nodes if self._decision else 0
        return min(
            sequence.tree_config.nodes, max(MAX_DEPTH, sequence.tree_config.depth, round(_TOKEN_BUDGET_FACTOR * usual))
        )

    def draft_params(self) -> DraftParams:
        """What the speculator is told."""
        return self._decision.params if self._decision else DraftParams()

    def observe(self, round: Round) -> None:
        self.estimates.observe(round)
        if self._pausing is not None:
            self._compare_with_plain_decoding(round, self._pausing)

    def _compare_with_plain_decoding(self, round: Round, pausing: Pausing) -> None:
        """Tells `pausing` what the round gained, or how much of a pause it used up. Its unit is one plain round."""
        batch = len(round.sequences)
        plain_s, usual_s = self.estimates.verify_s(batch), self.estimates.verify_s(round.rows)
        if plain_s is None or usual_s is None:
            return
        is_decoding = batch > 0 and not round.prefill_rows
        if pausing.is_paused:
            if is_decoding and round.had_spare_cores:
                self._time_with_spare_cores.add(round.verify_s / plain_s)
            pausing.count_down(1 if is_decoding else max(1.0, round.verify_s / plain_s))
        elif is_decoding:
            # A plain round would have had the draft's cores. It would also have been as much slower or faster than
            # usual as this pass was, which shows best how fast the machine is just now.
            plain_s *= self._time_with_spare_cores.value * round.verify_s / usual_s
            # The wait for the draft counts against it, but not the part in which it was reading prompts.
            reading_s = sum(step.seconds for step in round.draft_steps if step.kind == "prefill")
            spent_s = round.verified_s - min(round.proposed_s, round.asked_s + reading_s)
            pausing.judge(gain=round.tokens / batch - spent_s / plain_s, reading=reading_s / plain_s)

    def _is_stale(self, decision: Decision) -> bool:
        age = self.estimates.rounds - decision.made_at
        return age > min(_REVIEW_ROUNDS, decision.made_at // 2)

    def _new_decision(self, batch: int, tree_config: TreeConfig, search_space: SearchSpace) -> Decision | None:
        """Refits the estimates and searches the forecast. There is no decision until a pass has been timed."""
        estimates = self.estimates
        costs = estimates.refit()
        rates = estimates.rates()
        if costs is None:
            return None
        if tree_config.fixed_depth:
            costs = replace(costs, jitter=max(costs.jitter, _MIN_JITTER))
        # Each unit of the budget adds a branch for every sequence, and so this many rows to a draft step.
        rows_each = batch * (tree_config.width if tree_config.fixed_depth else 1)
        timed_budget = _BUDGET_GROWTH * estimates.largest_step // rows_each
        max_budget = min(MAX_BUDGET, max(DraftParams().budget, timed_budget))
        config = best_config(search_space, tree_config, batch, costs, rates, max_budget)
        # The speculator prices its work by the tokens that the engine could make in the same time. Where plain
        # decoding is faster than this configuration, that speed is the one to beat.
        speed = max(float(tokens_per_second(one, costs, rates)) for one in (config, SpeculationConfig("ar", batch)))
        params = DraftParams(
            verify_s=costs.verify_s.points,
            draft_s=costs.draft_s.points,
            pick_s=costs.pick_s.points if costs.pick_s else {},
            overhead_s=float(costs.overhead_s(batch)),
            tokens_per_s=speed,
            acceptance=rates.acceptance,
            budget=config.budget,
            backup=config.backup or "draft",
        )
        return Decision(config.tree_nodes, params, estimates.rounds)
