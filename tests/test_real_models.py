"""The real SmolLM2 pair. The slow test downloads 3.7 GB, and the others 270 MB."""

import re

import pytest
import torch
from transformers import AutoModelForCausalLM

from saguaro import LLM, SaguaroError, SamplingParams
from saguaro.checkpoints.sources import open_model
from saguaro.ops import _native
from tests import tiny

pytestmark = [pytest.mark.real, pytest.mark.timeout(1200)]
TARGET, DRAFT = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "Why is the sky blue?"}]


@pytest.fixture
def small_model():
    """A mirror of the hub may lack it, which says nothing about the engine."""
    try:
        open_model(DRAFT).fetch(before_download=lambda: None)
    except SaguaroError as error:
        if not re.search("Client error '40[34] ", str(error)):
            raise
        pytest.skip(f"the hub does not serve {DRAFT}")


def test_the_small_model_matches_transformers(small_model):
    with LLM(DRAFT) as llm:
        [result] = llm.chat(QUESTION, SamplingParams(temperature=0, max_tokens=40))
    prompt, output = result.prompt_token_ids, result.outputs[0].token_ids
    oracle = AutoModelForCausalLM.from_pretrained(open_model(DRAFT).location, dtype=torch.float32).requires_grad_(False)
    expected = oracle(torch.tensor([prompt + output])).logits[0]
    assert expected[len(prompt) - 1 : -1].argmax(-1).tolist() == output
    # The default keeps keys and values in float16. Where it also rounds the products' inputs to bfloat16, it is still
    # nearer than transformers' own bfloat16.
    rounded = oracle.bfloat16()(torch.tensor([prompt + output])).logits[0].float()
    usual = float((rounded - expected).abs().max()) if _native.instruction_sets()[0] == "avx512bf16" else 0.1
    for dtype, tolerance in (("float32", 1e-3), ("auto", usual)):
        actual = tiny.all_logits(tiny.runner_for(DRAFT, dtype=dtype), prompt + output)
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


@pytest.mark.slow
def test_the_modes_agree_on_the_real_pair():
    params = [SamplingParams(temperature=temperature, seed=1, max_tokens=20) for temperature in (0, 0.9)]
    outputs = []
    for mode in ("ar", "sd", "ssd"):
        with LLM(TARGET, DRAFT, mode=mode) as llm:
            results = llm.chat([QUESTION] * 2, params)
        outputs.append(tiny.ids(results))
        assert (results[0].stats.accepted_tokens > 5) == (mode != "ar")
    assert outputs[0] == outputs[1] == outputs[2]
    assert outputs[0][0] != outputs[0][1]


def test_an_unknown_hub_id():
    with pytest.raises(SaguaroError, match="HuggingFaceTB/no-such-model"):
        LLM("HuggingFaceTB/no-such-model")
