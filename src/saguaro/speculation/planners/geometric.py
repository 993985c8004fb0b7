"""The paper's geometric fan-out, with its two rates estimated as decoding goes."""

import math
import statistics
from collections.abc import Sequence

from saguaro.speculation.planners.chain import Outcome, Planner, Speculation, top_rivals
from saguaro.theory.fan_out import geometric_fan_out

# An observation loses this share of its weight each round, so the rates follow the text.
_FORGETTING = 0.005
# The starting rates count as this many rounds.
_PRIOR_ROUNDS = 8.0
# The fan-outs at which the miss rate is tracked, to fit its power law.
_PROBES = (1, 2, 4, 8)


class FanOutRates:
    """The acceptance rate a, and the power r in a miss rate that falls as F^-r."""

    def __init__(self, acceptance: float, power: float = 0.5) -> None:
        self._accepted = _PRIOR_ROUNDS * acceptance
        self._rejected = _PRIOR_ROUNDS * (1 - acceptance)
        self._misses = [_PRIOR_ROUNDS * 0.5 * count**-power for count in _PROBES]

    @property
    def acceptance(self) -> float:
        return min(0.99, max(0.01, self._accepted / (self._accepted + self._rejected + 1e-9)))

    @property
    def power(self) -> float:
        logs = [math.log(misses + 0.01) for misses in self._misses]
        return max(0.05, -statistics.linear_regression([math.log(count) for count in _PROBES], logs).slope)

    def observe(self, speculation: Speculation, outcome: Outcome) -> None:
        kept = 1 - _FORGETTING
        self._accepted = kept * self._accepted + outcome.accepted
        self._rejected = kept * self._rejected + (outcome.accepted < len(speculation.tokens))
        rivals = speculation.rivals(outcome.accepted)
        for index, count in enumerate(_PROBES):
            self._misses[index] = kept * self._misses[index] + (outcome.bonus not in rivals[:count])


class GeometricPlanner(Planner):
    def __init__(self) -> None:
        # As in the paper, the primary's rounds and the backup's have rates of their own.
        self.primary_rates = FanOutRates(0.75)
        self.backup_rates = FanOutRates(0.25)

    def plan(self, speculation: Speculation, budget: int) -> list[Outcome]:
        rates = self._rates_of(speculation)
        counts = geometric_fan_out(budget, len(speculation.tokens), rates.acceptance, rates.power)
        return top_rivals(speculation, counts)

    def observe(self, speculation: Speculation, outcome: Outcome) -> None:
        self._rates_of(speculation).observe(speculation, outcome)

    def fan_outs(self, lookahead: int, budget: int) -> Sequence[int]:
        return geometric_fan_out(budget, lookahead, self.primary_rates.acceptance, self.primary_rates.power)

    def _rates_of(self, speculation: Speculation) -> FanOutRates:
        return self.backup_rates if speculation.from_backup else self.primary_rates
