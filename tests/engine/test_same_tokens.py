"""The text depends on the seed alone."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from saguaro import LLM, SamplingParams
from tests import tiny
from tests.tiny import ids

prompts = st.lists(st.integers(0, tiny.VOCAB - 1), min_size=1, max_size=80)
params = st.builds(
    SamplingParams,
    max_tokens=st.integers(3, 40),
    min_tokens=st.integers(0, 3),
    temperature=st.sampled_from([0, 0.7, 1.5]),
    seed=st.integers(0, 2**64 - 1),
    top_k=st.sampled_from([0, 5]),
    top_p=st.sampled_from([1, 0.8]),
    min_p=st.sampled_from([0, 0.1]),
    presence_penalty=st.sampled_from([0, 1.5]),
    frequency_penalty=st.sampled_from([0, -0.5]),
    repetition_penalty=st.sampled_from([1, 1.3]),
    logit_bias=st.sampled_from([None, {7: 4, tiny.EOS: 3}]),
    stop=st.sampled_from([None, ["e", "th"]]),
    logprobs=st.sampled_from([None, 2]),
    lookahead=st.sampled_from([None, 0, 1, 6]),
)


@given(requests=st.lists(st.tuples(prompts, params), min_size=1, max_size=4))
def test_any_batch_with_a_draft_equals_plain_decoding_alone(plain, speculative, requests):
    together = speculative.generate(*map(list, zip(*requests, strict=True)))
    for result, request in zip(together, requests, strict=True):
        assert result.outputs == plain.generate(*request)[0].outputs


def test_greedy_text_is_that_of_transformers(speculative, oracle):
    expected = oracle.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=60, do_sample=False)[0, 3:].tolist()
    [result] = speculative.generate([1, 2, 3], SamplingParams(temperature=0, max_tokens=60))
    assert result.outputs[0].token_ids == expected
    assert 0 < result.stats.accepted_tokens < result.stats.drafted_tokens
    assert (result.stats.cache_hits > 0) == (speculative.mode == "ssd")


@pytest.mark.parametrize("extra", [{"temperature": 0}, {"top_k": 9}, {"frequency_penalty": 1, "logit_bias": {3: 5}}])
def test_a_draft_equal_to_the_target_has_everything_accepted(self_drafted, extra):
    [result] = self_drafted.generate("the end", SamplingParams(max_tokens=61, ignore_eos=True, seed=3, **extra))
    assert result.stats.accepted_tokens == result.stats.drafted_tokens == 50
    assert result.stats.rounds == 10


def test_the_torch_back_end_decodes_the_same_text(plain, target, draft):
    sampled = SamplingParams(max_tokens=24, seed=5, top_p=0.9)
    with LLM(target, draft, mode="ssd", backend="torch") as llm:
        assert ids(llm.generate(["one", "two"], sampled)) == ids(plain.generate(["one", "two"], sampled))


def test_unseeded_requests_vary_and_report_a_seed_that_repeats_them(speculative):
    results = [speculative.generate("a", SamplingParams(max_tokens=12, ignore_eos=True))[0] for _ in range(20)]
    assert len({tuple(tokens) for tokens in ids(results)}) == 20
    again = speculative.generate("a", SamplingParams(max_tokens=12, ignore_eos=True, seed=results[4].seed))
    assert ids(again) == ids(results[4:5])


def test_threads_share_an_engine(plain, speculative):
    each = [SamplingParams(max_tokens=30, seed=seed) for seed in range(6)]
    with ThreadPoolExecutor(3) as pool:
        texts = list(pool.map(lambda own: "".join(speculative.stream("hello", own)), each))
    assert texts == [result.outputs[0].text for result in plain.generate(["hello"] * 6, each)]
