"""Turns a draft's scores into probabilities of what the target will choose, and learns from what it did.

Both models start near a plain softmax of the scores, and are logistic regressions trained online.
"""

import math
import operator
from collections.abc import Sequence

from saguaro.sampling.coupling import Guess

# AdaGrad's first step, and the decay that keeps later steps from vanishing as the text changes.
_STEP, _MEMORY = 0.15, 0.998
# A gap between scores beyond this says nothing more.
_WIDEST_GAP = 8.0
# Further candidates add little to the odds against a token.
_RIVALS = 9


class _Weights:
    def __init__(self, *values: float) -> None:
        self.values = list(values)
        self._energy = [1.0] * len(values)

    def climb(self, gradient: Sequence[float]) -> None:
        for index, slope in enumerate(gradient):
            self._energy[index] = _MEMORY * self._energy[index] + slope * slope + (1 - _MEMORY)
            self.values[index] += _STEP * slope / math.sqrt(self._energy[index])


class Acceptance:
    """The chance that a token is accepted, given that those before it were."""

    def __init__(self) -> None:
        self._weights = _Weights(0.3, 0.9, -1.5, 1.2)

    def chance(self, guess: Guess, token: int) -> float:
        return self._chance(_features(guess, token))

    def observe(self, guess: Guess, token: int, accepted: bool) -> None:
        features = _features(guess, token)
        surprise = accepted - self._chance(features)
        self._weights.climb([surprise * feature for feature in features])

    def _chance(self, features: Sequence[float]) -> float:
        odds = sum(map(operator.mul, self._weights.values, features))
        return 0.5 + 0.5 * math.tanh(odds / 2)


def _features(guess: Guess, token: int) -> tuple[float, float, float, float]:
    """A constant and the draft's log odds for the token; or, where it lists no rival, a constant and its score."""
    rivals = dict(zip(guess.candidates[:_RIVALS], guess.scores, strict=False))
    own = rivals.pop(token, None)
    if not rivals:
        return 0.0, 0.0, 1.0, _bounded(own or 0.0)
    peak = max(rivals.values())
    rest = peak + math.log(sum([math.exp(score - peak) for score in rivals.values()]))
    return 1.0, _bounded((min(rivals.values()) - 1 if own is None else own) - rest), 0.0, 0.0


def _bounded(gap: float) -> float:
    return max(-_WIDEST_GAP, min(_WIDEST_GAP, gap))


class Bonus:
    """The chance that each listed token is the bonus token. What is left over goes to unlisted ones."""

    def __init__(self) -> None:
        # The scale of the scores, a premium for the first token, and one for all unlisted tokens together.
        self._weights = _Weights(1.0, 0.0, 1.5)

    def chances(self, scores: Sequence[float]) -> list[float]:
        """One for each score, best first, and then that of the unlisted tokens."""
        if not scores:
            return [1.0]
        scale, first, unlisted = self._weights.values
        logits = [scale * gap for gap in _gaps(scores)]
        logits[0] += first
        logits[-1] += unlisted
        peak = max(logits)
        weights = [math.exp(logit - peak) for logit in logits]
        total = sum(weights)
        return [weight / total for weight in weights]

    def observe(self, scores: Sequence[float], index: int) -> None:
        """`index` is the bonus token's, or len(scores) if it was not listed."""
        if scores:
            chances, gaps = self.chances(scores), _gaps(scores)
            expected = sum(chance * gap for chance, gap in zip(chances, gaps, strict=True))
            self._weights.climb(
                [gaps[index] - expected, (index == 0) - chances[0], (index == len(scores)) - chances[-1]]
            )


def _gaps(scores: Sequence[float]) -> list[float]:
    return [max(score - scores[0], -2 * _WIDEST_GAP) for score in (*scores, scores[-1])]
