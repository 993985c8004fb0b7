"""What the rounds so far say of this machine and this pair of models. The engine keeps no other estimates."""

from collections import deque
from statistics import median

from saguaro.policy.forecast import USUAL_LATE_SHARE, Costs, Rates
from saguaro.rounds import Round
from saguaro.theory.curves import Curve, RunningMean
from saguaro.theory.trees import miss_share

_USUAL = Rates()
# No round counts as further than this from the usual time, so that one stall is soon forgotten.
_WORST_RATIO = 2.0
# The passes that say how fast the machine is just now.
_RECENT = 12
_MODEL_STEPS = ("plan", "ahead", "draft")
# A head that drafts ahead chooses before the target's hidden states come. Measuring that loss costs tokens, so the
# counts start as if a trial had just shown the usual one. They fade round by round, towards a prior of a few choices
# that lost nothing, so a speculator that waits tries drafting ahead now and then.
_TRIAL_CHOICES, _LATE_PRIOR, _LATE_MEMORY = 50.0, 5.0, 0.998


class Estimates:
    def __init__(self, probed: Costs | None = None, memory: int = 200) -> None:
        """Times are those of the last `memory` samples, and rates those of about as many rounds.

        A probe has timed more sizes of verification than the rounds show. Its curve is then kept, and
        only stretched and scaled to follow them.
        """
        self._probed = probed
        self.rounds = 0  # those whose time counts: they read no prompt, and had only the target's own cores

        # Times, as samples of (rows, seconds). Overheads are by the number of sequences.
        probed_steps = probed.draft_s.points if probed else {}
        probed_picks = probed.pick_s.points if probed and probed.pick_s else {}
        self._passes: deque[tuple[int, float]] = deque(maxlen=memory)
        self._steps: deque[tuple[int, float]] = deque(probed_steps.items(), memory)
        self._picks: deque[tuple[int, float]] = deque(probed_picks.items(), memory)
        self._overheads: deque[tuple[int, float]] = deque(maxlen=memory)
        # A verification takes the time on this curve, multiplied by a scale that follows the machine's speed.
        self._verify_curve = probed.verify_s if probed else None
        self._scale = RunningMean(1.0, weight=0, memory=_RECENT)
        self._jitter = RunningMean(0.02, weight=2, memory=50)

        # Rates.
        self._acceptance = RunningMean(_USUAL.acceptance, weight=20, memory=3 * memory)
        self._ngram_tokens = RunningMean(1 / (1 - _USUAL.ngram_acceptance), memory=memory)
        self._right_when_late = USUAL_LATE_SHARE * _TRIAL_CHOICES
        self._right_when_redone = _TRIAL_CHOICES
        self._misses = RunningMean(1 - _USUAL.hit_rate, weight=20, memory=2 * memory)
        self._miss_share = RunningMean(miss_share(_USUAL.lookahead, _USUAL.budget), weight=20, memory=2 * memory)
        self._shares: dict[int, float] = {}  # by sequence: the miss share of the proposal that was last verified

    @property
    def largest_step(self) -> int:
        """The most rows that a draft step has lately been timed with."""
        return max((rows for rows, _ in self._steps), default=0)

    def verify_s(self, rows: int) -> float | None:
        """The time of a target pass with that many rows, or None until one has been timed."""
        if self._verify_curve is None:
            return None
        return self._scale.value * float(self._verify_curve(rows))

    def refit(self) -> Costs | None:
        """Fits the curves to the latest samples."""
        if self._passes:
            passes = list(self._passes)
            if self._probed:
                curve = self._probed.verify_s.stretched_to(passes)
                self._scale.value = median(seconds / float(curve(rows)) for rows, seconds in passes[-_RECENT:])
            else:
                curve = Curve.fitted(passes)
                self._scale.value = 1.0
            self._verify_curve = curve
        if self._verify_curve is None:
            return None
        # What has not been timed yet counts as all but free.
        draft_s = Curve.fitted(self._steps or [(1, 1e-6)])
        overhead_s = Curve.fitted(self._overheads or [(1, 1e-6)])
        pick_s = Curve.fitted(self._picks) if self._picks else None
        return Costs(self._verify_curve.scaled(self._scale.value), draft_s, overhead_s, self._jitter.value, pick_s)

    def rates(self) -> Rates:
        """The hit rate is scaled to the usual lookahead and budget."""
        misses = self._misses.value * miss_share(_USUAL.lookahead, _USUAL.budget) / self._miss_share.value
        return Rates(
            self._acceptance.value,
            max(0.0, 1 - misses),
            ngram_acceptance=1 - 1 / self._ngram_tokens.value,
            late_share=min(1.0, (self._right_when_late + _LATE_PRIOR) / (self._right_when_redone + _LATE_PRIOR)),
        )

    def observe(self, round: Round) -> None:
        for step in round.draft_steps:
            if step.kind in _MODEL_STEPS:
                samples = self._picks if step.is_pick else self._steps
                samples.append((step.rows, step.seconds))
        accuracy = round.accuracy
        self._right_when_late = _LATE_MEMORY * self._right_when_late + accuracy.right_when_late
        self._right_when_redone = _LATE_MEMORY * self._right_when_redone + accuracy.right_when_redone
        if accuracy.tested:
            self._acceptance.add(accuracy.right / accuracy.tested, accuracy.tested)
        self._observe_outcomes(round)
        if not round.only_decoded:
            return
        self.rounds += 1
        self._passes.append((round.rows, round.verify_s))
        self._overheads.append((len(round.sequences), round.overhead_s))
        if self._verify_curve is not None:
            scale = round.verify_s / float(self._verify_curve(round.rows))
            if self.rounds > 2:
                scale = min(scale, _WORST_RATIO * self._scale.value)
                self._jitter.add(min(0.5, abs(scale / self._scale.value - 1)))
            self._scale.add(scale)

    def _observe_outcomes(self, round: Round) -> None:
        for one in round.sequences:
            if one.from_backup:
                self._ngram_tokens.add(one.accepted + 1)
            # A hit or a miss is the look-up of the outcome of the proposal that was verified a round earlier.
            if one.hit is not None and one.sequence in self._shares:
                self._misses.add(not one.hit)
                self._miss_share.add(self._shares[one.sequence])
        self._shares = {one.sequence: miss_share(one.drafted, round.budget) for one in round.sequences}
