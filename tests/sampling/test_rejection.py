"""Under rejection the text changes with the draft, but its distribution must not."""

import itertools
from collections import Counter

import numpy as np
import pytest
from scipy import special, stats

from saguaro import LLM, SamplingParams
from saguaro.drafters.model import ModelDrafter
from saguaro.sampling.rejection import Rejection
from saguaro.sampling.saguaro_sampling import reshape
from tests import tiny
from tests.rig import Rig, logits_after

PROMPT, SAMPLES = [0, 1, 0, 1, 2, 0], 5000


def probability(tokens, top_k):
    total = 1.0
    for index, token in enumerate(tokens):
        logits = logits_after(bytes([*PROMPT, *tokens[:index]]), 3).astype(float)
        total *= special.softmax(np.where(logits >= np.sort(logits)[-top_k], logits, -np.inf))[token]
    return total


def p_value(rig, top_k=3):
    """Of the joint distribution of six tokens. Texts that are too rare to test alone share one cell."""
    params = [SamplingParams(max_tokens=6, seed=seed, n=100, top_k=top_k) for seed in range(SAMPLES // 100)]
    results = [rig.generate([PROMPT], one)[0] for one in params]
    seen = Counter(tuple(output.token_ids) for result in results for output in result.outputs)
    expected = {text: SAMPLES * probability(text, top_k) for text in itertools.product(range(3), repeat=6)}
    assert all(expected[text] > 0 for text in seen)
    assert min(sum(r.stats.cache_hits for r in results), sum(r.stats.cache_misses for r in results)) > SAMPLES / 4
    common = [text for text, count in expected.items() if count >= 5]
    cells = [[*(side[text] for text in common)] for side in (seen, expected)]
    return stats.chisquare(*([*cell, SAMPLES - sum(cell)] for cell in cells)).pvalue


def rig(c=0.3, **options):
    return Rig(vocab=3, blur=1.0, coupling=Rejection(c), lookahead=2, budget=2, **options)


@pytest.mark.parametrize(
    ("backup", "planner", "c", "top_k"),
    [
        pytest.param("draft", "geometric", 0.3, 3, marks=pytest.mark.slow),
        pytest.param("ngram", "probability", 0.3, 3, marks=pytest.mark.slow),
        pytest.param("random", "uniform", 0.0, 3, marks=pytest.mark.slow),
        pytest.param("none", "geometric", 0.3, 3, marks=pytest.mark.slow),
        ("auto", "probability", 0.6, 2),
    ],
)
def test_six_tokens_have_the_targets_joint_distribution(backup, planner, c, top_k):
    assert p_value(rig(c, backup=backup, planner=planner), top_k) > 0.002


@pytest.mark.slow
def test_a_lookahead_and_a_budget_that_adapt_keep_the_distribution():
    assert p_value(rig(adaptive=True, backup="auto")) > 0.002


@pytest.mark.slow
def test_dropping_unsure_tokens_after_drawing_them_fails_that_test():
    class Timid(ModelDrafter):
        def candidates_after(self, trees, nodes, proposing):
            candidates = super().candidates_after(trees, nodes, proposing)
            for row, q in enumerate(candidates.q):
                if q and q.probabilities[q.tokens.index(candidates.tokens[row, 0])] <= 0.3:
                    candidates.tokens[row], candidates.scores[row] = -1, -np.inf
            return candidates

    assert p_value(rig(drafter=Timid)) < 1e-6


def test_saguaro_sampling_trades_acceptance_for_hits():
    def rates(c):
        found = Rig(vocab=12, coupling=Rejection(c), planner="geometric", lookahead=2, budget=6)
        total = found.generate([PROMPT], SamplingParams(max_tokens=30, seed=0, n=60))[0].stats
        return total.hit_rate, total.tokens_per_round

    (plain_hits, plain_tokens), (hits, tokens) = rates(1), rates(0.1)
    assert hits > plain_hits + 0.05
    assert tokens < plain_tokens


def test_reshaping():
    np.testing.assert_allclose(reshape(np.array([4.0, 2, 1]), 2, 0.5), [0.5, 0.25, 0.25])
    np.testing.assert_allclose(reshape(np.array([3.0, 1]), 2, 0), [0.75, 0.25])


@pytest.mark.parametrize("mode", ["sd", "ssd"])
def test_on_a_real_decoder(target, plain, mode):
    greedy = SamplingParams(temperature=0, max_tokens=40)
    options = {"coupling": "rejection", "draft_quantization": "none", "lookahead": 3, "backup": "draft"}
    with LLM(target, target, mode=mode, **options) as llm:
        assert tiny.ids(llm.generate("a", greedy)) == tiny.ids(plain.generate("a", greedy))
        total = llm.generate("a", SamplingParams(top_k=20, seed=1, max_tokens=60, ignore_eos=True))[0].stats
    assert total.accepted_tokens == total.drafted_tokens > 40
