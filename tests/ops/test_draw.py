"""The sampling ops' contract, over every back end."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from saguaro.ops import _native, noise
from saguaro.ops.backend import Filter, Penalties
from saguaro.ops.cpu import CpuBackend
from saguaro.ops.reference import TorchBackend
from saguaro.ops.top_k import top_k_by_group
from tests.tiny import draws


@pytest.fixture(scope="module", params=[*_native.instruction_sets(), "torch"])
def backend(request):
    return TorchBackend() if request.param == "torch" else CpuBackend(2, isa=request.param)


def random_logits(seed, vocab):
    return 3 * torch.randn(1, vocab, generator=torch.Generator().manual_seed(seed))


@given(key=st.integers(0, 2**64 - 1), vocab=st.integers(5, 700), temperature=st.sampled_from([0, 0.01, 0.7, 2]))
def test_ranking_follows_the_scalar_definition_of_the_noise(backend, key, vocab, temperature):
    logits = random_logits(vocab, vocab)
    gumbels = [-math.log(-math.log1p(-noise.uniform(noise.derive(key, token)))) for token in range(vocab)]
    scores = logits[0].double().numpy() + temperature * np.array(gumbels)
    ranking = backend.draw(logits, draws([(temperature, -math.inf, key)]), 5)
    assert ranking.tokens[0].tolist() == np.argsort(-scores)[:5].tolist()
    np.testing.assert_allclose(ranking.scores[0], np.sort(scores)[:-6:-1], rtol=1e-6)


@given(
    seed=st.integers(0, 999),
    temperature=st.sampled_from([0.3, 1.0, 1.7]),
    top_k=st.sampled_from([0, 1, 7, 5000]),
    top_p=st.sampled_from([1.0, 0.95, 0.5, 0.01]),
    min_p=st.sampled_from([0.0, 0.05, 1.0]),
)
def test_filters_keep_what_transformers_keeps(backend, seed, temperature, top_k, top_p, min_p):
    logits = random_logits(seed, 333)
    expected = logits.double() / temperature
    for warper in (MinPLogitsWarper(min_p), TopKLogitsWarper(top_k or 333), TopPLogitsWarper(top_p)):
        expected = warper(None, expected)
    [floor] = backend.cutoffs(logits, [Filter(temperature, top_k, top_p, min_p)])
    assert torch.equal(logits >= floor, expected.isfinite())
    [total] = backend.normalizers(logits, [(temperature, floor)])
    assert total / temperature == pytest.approx(float(expected.logsumexp(1)), abs=1e-5)


def test_ties_floors_and_empty_rows(backend):
    logits = torch.tensor([[1, 5, 5, 2], [math.nan] * 4, [-math.inf] * 4])
    assert backend.draw(logits, draws([(0, 2, 0)] * 3), 5).tokens.tolist() == [[1, 2, 3, -1, -1], [-1] * 5, [-1] * 5]
    floors = backend.cutoffs(logits, [Filter(1, 2, 0.5, 0.1)] * 3)
    assert backend.draw(logits, draws((1, floor, 7) for floor in floors), 1).tokens[1:].tolist() == [[-1], [-1]]


def test_upper_tail_is_right_for_a_large_vocabulary():
    vocab, rules = 150_000, draws((1, -math.inf, noise.derive(5, i)) for i in range(600))
    ranking = CpuBackend().draw(torch.zeros(1, vocab).expand(600, vocab), rules, 1)
    assert stats.kstest(ranking.scores[:, 0] - math.log(vocab), "gumbel_r").pvalue > 0.01
    assert stats.kstest(ranking.tokens[:, 0] / vocab, "uniform").pvalue > 0.01


@given(key=st.integers(0, 2**64 - 1), counter=st.integers(0, 2**40))
def test_keys_for_many_rows_are_those_for_one(key, counter):
    assert noise.derive_each(np.array([key], np.uint64), np.array([counter])).tolist() == [noise.derive(key, counter)]


@given(
    nodes=st.lists(st.tuples(st.sampled_from([-1.0, 0.0, 0.1, 0.5, 0.9]), st.integers(0, 3)), max_size=30),
    quotas=st.lists(st.integers(-1, 6), min_size=4, max_size=4),
)
def test_each_group_gets_its_best_positive_scores(nodes, quotas):
    expected = []
    for group, quota in enumerate(quotas):
        members = [index for index, (score, own) in enumerate(nodes) if own == group and score > 0]
        expected += sorted(members, key=lambda index: -nodes[index][0])[: max(0, quota)]
    scores, groups = np.array([score for score, _ in nodes]), np.array([group for _, group in nodes], np.int64)
    assert np.flatnonzero(top_k_by_group(scores, groups, np.array(quotas))).tolist() == sorted(expected)


@given(paths=st.lists(st.lists(st.integers(-1, 13), min_size=4, max_size=4), min_size=3, max_size=3))
def test_a_row_is_penalised_for_its_history_and_its_own_path(backend, paths):
    histories, amounts = [{1: 0, 4: 2, 12: 1}, {7: 3, -1: 0, -2: 0}], [(1.5, 0.25, 0.5), (0.5, -1, 0)]
    seq_indices, logits = [1, 0, 1], 3 * torch.randn(3, 13, generator=torch.Generator().manual_seed(0))
    expected = logits.clone()
    for row, (seq_index, path) in enumerate(zip(seq_indices, paths, strict=True)):
        (repetition, frequency, presence), counts = amounts[seq_index], Counter(histories[seq_index])
        counts.update(path)
        for token in counts.keys() & range(12):
            expected[row, token] *= 1 / repetition if expected[row, token] > 0 else repetition
            expected[row, token] -= frequency * counts[token] + presence * (counts[token] > 0)
    tokens, counts = np.array([list(one) for one in histories], np.int32), [list(one.values()) for one in histories]
    # The draft's rows are cut to the target's vocabulary, so they are strided.
    backend.penalize(
        logits[:, :12],
        Penalties(np.array(seq_indices), np.array(paths), tokens, np.float32(counts), np.float32(amounts)),
    )
    torch.testing.assert_close(logits, expected)
