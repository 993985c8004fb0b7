"""Sampling from a few tokens of each row, against the reference ops on the whole vocabulary."""

import numpy as np
import pytest

from saguaro.ops.backend import Biases, Draws, Filter, Penalties
from saguaro.ops.reference import TorchBackend
from saguaro.ops.sparse_sampling import SparseSampling

ROWS, VOCAB = 6, 40


def distinct_tokens(rng, lists, width):
    """Each list ends in up to two entries of padding."""
    tokens = np.stack([rng.permutation(VOCAB)[:width] for _ in range(lists)])
    return np.where(np.arange(width) < width - rng.integers(3, size=(lists, 1)), tokens, -1)


def sampled(backend, seed):
    rng = np.random.default_rng(seed)
    scores = rng.normal(size=(ROWS, 14)).round(1).astype(np.float32)  # with ties
    logits = backend.spread(scores, distinct_tokens(rng, ROWS, 14), VOCAB)
    assert tuple(logits.shape) == (ROWS, VOCAB)
    amounts = rng.choice(np.float32([-np.inf, -1, 0.5, 2]), (2, 9))
    backend.bias(logits, Biases(rng.integers(-1, 2, ROWS), distinct_tokens(rng, 2, 9), amounts))
    history = distinct_tokens(rng, 3, 15).astype(np.int32), rng.integers(3, size=(3, 15)).astype(np.float32)
    paths, penalties = rng.integers(-1, VOCAB, (ROWS, 9)), rng.uniform(0.5, 1.5, (3, 3)).astype(np.float32)
    backend.penalize(logits, Penalties(rng.integers(3, size=ROWS), paths, *history, penalties))
    backend.keep(logits, np.array([1, 4]), rng.random((2, VOCAB)) < 0.7)
    floors = backend.cutoffs(logits, [Filter(0.8, row, 0.9, 0.05) for row in range(ROWS)])
    draws = Draws(np.array([0, 0.5, 1, 2, 0, 1.0]), floors, rng.integers(2**64, size=ROWS, dtype=np.uint64))
    chosen, ranking = backend.draw_and_rank(logits, draws, 16)
    return chosen, *ranking, backend.normalizers(logits, [(0.8, floor) for floor in floors])


@pytest.mark.parametrize("seed", range(20))
def test_it_samples_as_if_the_other_tokens_were_banned(seed):
    for ours, expected in zip(sampled(SparseSampling(), seed), sampled(TorchBackend(), seed), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-5)
