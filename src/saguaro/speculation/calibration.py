"""Turns a draft's scores into the probabilities of the target's next token, and learns from what the target chose.

There is one model for a position with top-k candidates, and one for a position with a single token. Both are logistic
regressions that are trained online, and the first starts near a plain softmax of the scores.
"""

import numpy as np
from numpy.typing import NDArray

from saguaro.arrays import Doubles, Flags, Ints
from saguaro.sampling.coupling import Candidates

# AdaGrad's first step, and the decay that keeps later steps from vanishing as the text changes.
_STEP, _MEMORY = 0.15, 0.998
# A gap between scores beyond this says nothing more.
_WIDEST_GAP = 10.0

# Scores mean different things when greedy, under shared noise, and for a choice that was drawn from a q.
_GREEDY, _NOISED, _DRAWN_FROM_Q = range(3)

Scores = NDArray[np.float32]


class _Weights:
    """One row of weights for each kind of scores."""

    def __init__(self, kinds: int, *values: float) -> None:
        self.values = np.tile(values, (kinds, 1))
        self._squared_gradients = np.ones_like(self.values)

    def ascend(self, kinds: Ints, gradients: Doubles) -> None:
        """Takes one AdaGrad step, from the kind and the log-likelihood's gradient at each position."""
        is_kind = kinds == np.arange(len(self.values))[:, None]  # [kinds, positions]; a product with it sums by kind
        decay = _MEMORY ** is_kind.sum(1, keepdims=True)
        self._squared_gradients = decay * self._squared_gradients + is_kind @ gradients**2 + (1 - decay)
        step = _STEP * (is_kind @ gradients) / np.sqrt(self._squared_gradients)
        # The gradients of a large batch are all taken at one point, so their sum could overshoot.
        self.values += np.clip(step, -2 * _STEP, 2 * _STEP)


class _TopKModel:
    """A softmax over the draft's choice, each other candidate, and all unlisted tokens together."""

    def __init__(self) -> None:
        # The columns are a bias and a scale for the choice, a scale for the others, and a bias for the unlisted.
        self._weights = _Weights(3, 0.3, 0.9, 1.0, 1.5)

    def probs(self, scores: Scores, kinds: Ints) -> Scores:
        """[rows, candidates + 1], with the unlisted tokens last."""
        weights = self._weights.values.astype(np.float32)[kinds]
        gaps = _gaps(scores)
        logits = gaps * weights[:, 2:3]
        logits[:, 0] = weights[:, 0] + weights[:, 1] * gaps[:, 0]
        logits[:, -1] += weights[:, 3]
        shares: Scores = np.exp(logits)
        shares[:, :-1] = np.where(scores > -np.inf, shares[:, :-1], 0)  # padding is never chosen
        shares /= shares.sum(1, keepdims=True)
        return shares

    def learn(self, scores: Scores, kinds: Ints, picked: Ints) -> None:
        """`picked` is the column of the target's token."""
        # The gradient by each logit is 1 for the picked column, less the probability that the column was given.
        by_logit = -self.probs(scores, kinds).astype(np.float64)
        by_logit[np.arange(len(picked)), picked] += 1
        by_scale = by_logit * _gaps(scores)
        gradients = np.stack([by_logit[:, 0], by_scale[:, 0], by_scale[:, 1:].sum(1), by_logit[:, -1]], 1)
        self._weights.ascend(kinds, gradients)


def _gaps(scores: Scores) -> Scores:
    """Each score less the second candidate's. A further column, for the unlisted tokens, repeats the last one."""
    gaps = np.empty((len(scores), scores.shape[1] + 1), np.float32)
    np.subtract(scores, scores[:, 1:2], out=gaps[:, :-1])
    gaps[:, -1] = gaps[:, -2]
    return np.fmax(np.fmin(gaps, _WIDEST_GAP), -_WIDEST_GAP)


class _SingleTokenModel:
    """For a choice with no other candidate, such as an n-gram's. The primary's are one kind, and a backup's another."""

    def __init__(self) -> None:
        self._weights = _Weights(2, -1.5, 1.2)

    def probs(self, scores: Scores, kinds: Ints) -> Doubles:
        log_odds = (self._weights.values[kinds] * _features(scores)).sum(1)
        probs: Doubles = 0.5 + 0.5 * np.tanh(log_odds / 2)  # the logistic function, in a form that cannot overflow
        return probs

    def learn(self, scores: Scores, kinds: Ints, accepted: Flags) -> None:
        errors = accepted - self.probs(scores, kinds)
        self._weights.ascend(kinds, errors[:, None] * _features(scores))


def _features(scores: Scores) -> Doubles:
    return np.stack([np.ones(len(scores)), np.fmax(np.fmin(scores, _WIDEST_GAP), -_WIDEST_GAP)], 1)


class Calibration:
    def __init__(self) -> None:
        self._top_k = _TopKModel()
        self._single_token = _SingleTokenModel()

    def token_probs(self, candidates: Candidates, sampled: Flags, from_backup: bool) -> Scores:
        """The probability that the target picks each candidate. `sampled` marks the rows with a temperature above 0."""
        has_top_k = candidates.tokens[:, 1] >= 0
        kinds = _kinds(candidates, sampled)
        if has_top_k.all():
            return self._top_k.probs(candidates.scores, kinds)[:, :-1]
        token_probs = np.zeros(candidates.scores.shape, np.float32)
        lone = self._single_token.probs(candidates.scores[:, 0], np.full(len(token_probs), int(from_backup)))
        token_probs[:, 0] = np.where(candidates.tokens[:, 0] >= 0, lone, 0)
        if has_top_k.any():
            token_probs[has_top_k] = self._top_k.probs(candidates.scores[has_top_k], kinds[has_top_k])[:, :-1]
        return token_probs

    def learn(self, candidates: Candidates, sampled: Flags, from_backup: Flags, tokens: Ints) -> None:
        """`tokens` are the target's, at the positions of these candidates."""
        has_top_k = candidates.tokens[:, 1] >= 0
        matches = candidates.tokens == tokens[:, None]
        if has_top_k.any():
            unlisted = matches.shape[1]
            picked = np.where(matches.any(1), matches.argmax(1), unlisted)
            kinds = _kinds(candidates, sampled)
            self._top_k.learn(candidates.scores[has_top_k], kinds[has_top_k], picked[has_top_k])
        is_lone = ~has_top_k & (candidates.tokens[:, 0] >= 0)
        if is_lone.any():
            kinds = from_backup[is_lone].astype(np.int64)
            self._single_token.learn(candidates.scores[is_lone, 0], kinds, matches[is_lone, 0])


def _kinds(candidates: Candidates, sampled: Flags) -> Ints:
    kinds = np.where(sampled, _NOISED, _GREEDY)
    kinds[candidates.q.astype(np.bool_)] = _DRAWN_FROM_Q
    return kinds
