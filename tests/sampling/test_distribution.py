"""What is sampled, against the target as transformers computes it."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

from saguaro import SamplingParams
from saguaro.ops.cpu import CpuBackend
from tests import tiny

PROMPT = [5, 6, 7]
TOP_K, TEMPERATURE = 4, 1.3


def next_probabilities(oracle, tokens):
    top = (oracle(torch.tensor([tokens])).logits[0, -1].double() / TEMPERATURE).topk(TOP_K)
    return dict(zip(top.indices.tolist(), top.values.softmax(0).tolist(), strict=True))


def p_value(llm, oracle, samples=2000):
    """Of the first three tokens together. The second is a verified one, and the third a bonus or not."""
    joint = {(): 1.0}
    for _ in range(3):
        joint = {
            (*path, token): p * q
            for path, p in joint.items()
            for token, q in next_probabilities(oracle, [*PROMPT, *path]).items()
        }
    params = SamplingParams(temperature=TEMPERATURE, top_k=TOP_K, max_tokens=3, ignore_eos=True)
    results = llm.generate([PROMPT] * samples, [replace(params, seed=seed) for seed in range(samples)])
    seen = [tuple(tokens) for tokens in tiny.ids(results)]
    assert set(seen) <= set(joint)
    return stats.chisquare([seen.count(path) for path in joint], samples * np.array(list(joint.values()))).pvalue


def test_frequencies_match_the_target(speculative, oracle):
    assert p_value(speculative, oracle) > 0.01


def test_the_same_test_fails_for_a_biased_sampler(plain, oracle, monkeypatch):
    draw = CpuBackend.draw

    def too_cold(self, logits, draws, count):
        return draw(self, logits, draws._replace(temperatures=0.7 * draws.temperatures), count)

    monkeypatch.setattr(CpuBackend, "draw", too_cold)
    assert p_value(plain, oracle) < 1e-4


@pytest.mark.parametrize(
    "penalty",
    [{name: value} for name in ("presence_penalty", "frequency_penalty") for value in (-2, 2)]
    + [{"repetition_penalty": 0.6}, {"repetition_penalty": 1.8, "logit_bias": {9: 3}}],
    ids=str,
)
def test_penalties_count_the_proposals_before_them(self_drafted, oracle, penalty):
    params, prompt, output = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True, **penalty), [9] * 8, []
    for _ in range(40):
        logits = oracle(torch.tensor([prompt + output])).logits[0, -1]
        for token, bias in (params.logit_bias or {}).items():
            logits[token] += bias
        for token in set(prompt + output):
            logits[token] *= params.repetition_penalty ** (-1 if logits[token] > 0 else 1)
            logits[token] -= params.frequency_penalty * output.count(token) + params.presence_penalty * (
                token in output
            )
        output.append(int(logits.argmax()))
    assert tiny.ids(self_drafted.generate(prompt, params)) == [output]
    assert tiny.ids(self_drafted.generate(prompt, SamplingParams(temperature=0, max_tokens=40))) != [output]


def test_bias_and_min_p_reach_every_position(speculative):
    greedy = SamplingParams(temperature=0, max_tokens=50, ignore_eos=True)
    [liked] = tiny.ids(speculative.generate(PROMPT, greedy))
    [banned] = tiny.ids(speculative.generate(PROMPT, replace(greedy, logit_bias=dict.fromkeys(liked[1:], -100))))
    assert not set(banned) & set(liked[1:])
    assert tiny.ids(speculative.generate(PROMPT, replace(greedy, temperature=1, min_p=1))) == [liked]


def test_logprobs_are_the_targets_raw_ones(speculative, oracle):
    params = SamplingParams(temperature=2, seed=1, max_tokens=12, logprobs=3, logit_bias={4: 2}, ignore_eos=True)
    output = speculative.generate(PROMPT, params)[0].outputs[0]
    expected = oracle(torch.tensor([PROMPT + output.token_ids])).logits[0, 2:-1].log_softmax(-1)
    for token, entry, row in zip(output.token_ids, output.logprobs, expected, strict=True):
        assert set(entry) == {token, *row.topk(3).indices.tolist()}
        for other, value in entry.items():
            assert value.logprob == pytest.approx(float(row[other]), abs=1e-4)
            assert value.rank == 1 + (row > row[other]).sum()
    assert output.cumulative_logprob == pytest.approx(float(expected[range(12), output.token_ids].sum()), abs=1e-3)


def test_logprobs_stay_finite_under_filters(plain):
    output = plain.generate(PROMPT, SamplingParams(top_k=1, logprobs=5, max_tokens=3, ignore_eos=True))[0].outputs[0]
    values = [value.logprob for entry in output.logprobs for value in entry.values()]
    assert len(json.loads(json.dumps(values, allow_nan=False))) == 15
