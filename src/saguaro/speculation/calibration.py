"""Turns a draft's scores into the chances of what the target will choose, and learns from what it did choose.

Both models are logistic regressions that are trained online. They start near a plain softmax of the scores.
"""

import numpy as np
from numpy.typing import NDArray

from saguaro.arrays import Doubles, Flags, Ints
from saguaro.sampling.coupling import Guesses

# AdaGrad's first step, and the decay that keeps later steps from vanishing as the text changes.
_STEP, _MEMORY = 0.15, 0.998
# A gap between scores beyond this says nothing more.
_WIDEST_GAP = 10.0

Scores = NDArray[np.float32]


class _Weights:
    """One row of weights for each kind of guess."""

    def __init__(self, kinds: int, *values: float) -> None:
        self.values = np.tile(values, (kinds, 1))
        self._energy = np.ones_like(self.values)

    def climb(self, kinds: Ints, gradients: Doubles) -> None:
        is_kind = kinds == np.arange(len(self.values))[:, None]
        kept = _MEMORY ** is_kind.sum(1, keepdims=True)
        self._energy = kept * self._energy + is_kind @ gradients**2 + (1 - kept)
        # The steps of a large batch are all taken from one point, so together they could overshoot.
        self.values += np.clip(_STEP * (is_kind @ gradients) / np.sqrt(self._energy), -2 * _STEP, 2 * _STEP)


class Ranked:
    """For a guess with rivals: a softmax over its choice, each rival, and all unlisted tokens together.

    Scores mean different things when greedy, under noise and for a choice that was drawn from a q.
    Those are the three kinds.
    """

    def __init__(self) -> None:
        # A premium and a scale for the choice, a scale for the rivals, and a premium for the unlisted.
        self._weights = _Weights(3, 0.3, 0.9, 1.0, 1.5)

    def chances(self, scores: Scores, kinds: Ints) -> Scores:
        """[rows, candidates + 1], the unlisted tokens last."""
        weights, gaps = self._weights.values.astype(np.float32)[kinds], _gaps(scores)
        logits = gaps * weights[:, 2:3]
        logits[:, 0] = weights[:, 0] + weights[:, 1] * gaps[:, 0]
        logits[:, -1] += weights[:, 3]
        shares: Scores = np.exp(logits)
        shares[:, :-1] *= scores > -np.inf
        shares /= shares.sum(1, keepdims=True)
        return shares

    def learn(self, scores: Scores, kinds: Ints, picked: Ints) -> None:
        """`picked` is the column of the target's token."""
        surprise, gaps = -self.chances(scores, kinds).astype(np.float64), _gaps(scores)
        surprise[np.arange(len(picked)), picked] += 1
        pulls = surprise * gaps
        self._weights.climb(kinds, np.stack([surprise[:, 0], pulls[:, 0], pulls[:, 1:].sum(1), surprise[:, -1]], 1))


def _gaps(scores: Scores) -> Scores:
    """From the best rival. The unlisted tokens count as level with the last column."""
    gaps = np.empty((len(scores), scores.shape[1] + 1), np.float32)
    np.subtract(scores, scores[:, 1:2], out=gaps[:, :-1])
    gaps[:, -1] = gaps[:, -2]
    return np.fmax(np.fmin(gaps, _WIDEST_GAP), -_WIDEST_GAP)


class Lone:
    """For a guess without rivals, such as an n-gram's. The primary's guesses are one kind, and a backup's another."""

    def __init__(self) -> None:
        self._weights = _Weights(2, -1.5, 1.2)

    def chances(self, scores: Scores, kinds: Ints) -> Doubles:
        odds = (self._weights.values[kinds] * _features(scores)).sum(1)
        chances: Doubles = 0.5 + 0.5 * np.tanh(odds / 2)
        return chances

    def learn(self, scores: Scores, kinds: Ints, accepted: Flags) -> None:
        self._weights.climb(kinds, (accepted - self.chances(scores, kinds))[:, None] * _features(scores))


def _features(scores: Scores) -> Doubles:
    return np.stack([np.ones(len(scores)), np.fmax(np.fmin(scores, _WIDEST_GAP), -_WIDEST_GAP)], 1)


class Calibration:
    def __init__(self) -> None:
        self._ranked, self._lone = Ranked(), Lone()

    def odds(self, guesses: Guesses, sampled: Flags, from_backup: bool) -> Scores:
        """The chance of each listed token."""
        has_rivals, kinds = guesses.tokens[:, 1] >= 0, _kinds(guesses, sampled)
        if has_rivals.all():
            return self._ranked.chances(guesses.scores, kinds)[:, :-1]
        odds = np.zeros(guesses.scores.shape, np.float32)
        lone = self._lone.chances(guesses.scores[:, 0], np.full(len(odds), int(from_backup)))
        odds[:, 0] = lone * (guesses.tokens[:, 0] >= 0)
        if has_rivals.any():
            odds[has_rivals] = self._ranked.chances(guesses.scores[has_rivals], kinds[has_rivals])[:, :-1]
        return odds

    def learn(self, guesses: Guesses, sampled: Flags, from_backup: Flags, tokens: Ints) -> None:
        """`tokens` are the target's, at the positions of these guesses."""
        has_rivals, matches = guesses.tokens[:, 1] >= 0, guesses.tokens == tokens[:, None]
        if has_rivals.any():
            picked = np.where(matches.any(1), matches.argmax(1), matches.shape[1])
            self._ranked.learn(guesses.scores[has_rivals], _kinds(guesses, sampled)[has_rivals], picked[has_rivals])
        is_lone = ~has_rivals & (guesses.tokens[:, 0] >= 0)
        if is_lone.any():
            self._lone.learn(guesses.scores[is_lone, 0], from_backup[is_lone].astype(np.int64), matches[is_lone, 0])


def _kinds(guesses: Guesses, sampled: Flags) -> Ints:
    return np.where(guesses.q.astype(np.bool_), 2, sampled)
