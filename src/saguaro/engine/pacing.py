"""Watches the clock for the engine: what a row costs, and whether drafting pays at all."""

import itertools
from collections.abc import Sequence as Many

from saguaro.engine.record import Round
from saguaro.engine.sequence import Sequence
from saguaro.speculation.messages import Pace
from saguaro.theory.estimates import Curve, RunningMean

# A trial of drafting lasts at least this many rounds, and ends once it has lost a plain round's time.
TRIAL_ROUNDS = 6
# Past gains excuse at most this many plain rounds of later losses.
MOST_CREDIT_ROUNDS = 4
# A pause is long enough that failed trials take this share of the time.
TRIAL_SHARE = 0.01
LONGEST_PAUSE_ROUNDS = 500
_PRICED_ROWS = 16


class Pacer:
    def __init__(self, verify_s: Curve | None = None, may_pause: bool = False) -> None:
        """`verify_s` gives the shape of a pass's time against its rows. Its scale follows the measurements."""
        self._curve = verify_s or Curve({1: 1.0})
        self._marginal: dict[int, list[float]] = {}  # by batch size: the time of each sequence's next row
        self._scale = RunningMean(1.0, weight=0, memory=8)
        self._rows_each = RunningMean(1.0, weight=0, memory=16)
        self._tokens_each = RunningMean(2.0, weight=2, memory=50)
        self._slowdown = RunningMean(1.3, weight=2, memory=50)  # of a round, against a plain one
        self._may_pause = may_pause
        self._credit = self._reading = 0.0  # in plain rounds
        self._tried = self._pause = 0  # rounds
        self._on_trial = False

    def speculating(self, running: Many[Sequence]) -> Many[Sequence]:
        """Those to draft for. After a pause a few go first, so that a useless draft reads few prompts."""
        able = [sequence for sequence in running if sequence.lookahead]
        return [] if self._pause else able[: max(1, len(able) // 4)] if self._on_trial else able

    def pace(self, batch: int) -> Pace:
        batch = max(1, batch)
        if batch not in self._marginal:
            times = [self._curve(batch * (1 + drafted)) for drafted in range(_PRICED_ROWS + 1)]
            self._marginal[batch] = [(after - before) / batch for before, after in itertools.pairwise(times)]
        # Time is worth at least what plain decoding makes of it.
        rate = batch * max(1.0, self._tokens_each.value / self._slowdown.value) / self._curve(batch)
        prices = [rate * time for time in self._marginal[batch]]
        return Pace(self._scale.value * self._curve(batch * self._rows_each.value), rate / self._scale.value, prices)

    def observe(self, round: Round) -> None:
        batch = len(round.sequences)
        if not batch or round.prefill_rows:
            return
        scale = (round.verified_s - round.proposed_s) / self._curve(round.rows)
        self._scale.add(scale)
        self._rows_each.add(round.rows / batch)
        if self._pause:
            self._pause -= 1
            return
        # Reading a prompt is paid once, so it lengthens a pause but does not count against the draft.
        reading_s = sum(step.end_s - step.start_s for step in round.draft_steps if step.kind == "prefill")
        plain_s = scale * self._curve(batch)
        slowdown = (round.verified_s - min(round.proposed_s, round.asked_s + reading_s)) / plain_s
        self._reading += reading_s / plain_s
        self._tokens_each.add(round.tokens / batch)
        self._slowdown.add(slowdown)
        if self._may_pause:
            self._judge(round.tokens / batch - slowdown)

    def _judge(self, gain: float) -> None:
        self._credit = min(MOST_CREDIT_ROUNDS, self._credit + gain)
        self._tried += 1
        if self._tried < TRIAL_ROUNDS:
            return
        if self._credit > 0:
            self._reading, self._on_trial = 0.0, False
        elif self._credit < -1 or (self._on_trial and self._tried >= 4 * TRIAL_ROUNDS):
            self._pause = min(
                LONGEST_PAUSE_ROUNDS, max(TRIAL_ROUNDS, int((self._reading - self._credit) / TRIAL_SHARE))
            )
            self._credit, self._reading, self._tried, self._on_trial = 0.0, 0.0, 0, True
