"""Two of the families on their published weights. It downloads 9 GB, needs 16 GB of memory, and is not part of CI.

pytest -s tests/families/on_real_weights.py
"""

import logging

import pytest
import torch
from transformers import AutoModelForCausalLM

from saguaro import LLM, SamplingParams
from saguaro.checkpoints.sources import open_model

pytestmark = [pytest.mark.real, pytest.mark.timeout(3600)]
MODELS = ["ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B"]
# Each question, with something that any sensible answer has.
QUESTIONS = {
    "What is the capital of Australia?": "canberra",
    "Why is the sky blue?": "scatter",
    "Write a Python function that adds two numbers.": "def ",
}
GREEDY = SamplingParams(temperature=0, max_tokens=48)
# Logits this close may change places, since keys and values are kept in float16.
NEAR_TIE = 0.05


def answers(name, **options):
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    with LLM(name, max_model_len=1024, **options) as llm:
        return llm.chat(chats, GREEDY, chat_template_kwargs={"enable_thinking": False})


@pytest.mark.parametrize("name", MODELS)
def test_the_greedy_text_of_transformers(name, caplog):
    with caplog.at_level(logging.WARNING):
        results = answers(name)
    assert not caplog.messages
    oracle = AutoModelForCausalLM.from_pretrained(open_model(name).location, dtype=torch.float32).requires_grad_(False)
    for result in results:
        prompt, output = result.prompt_token_ids, result.outputs[0].token_ids
        logits = oracle(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1]
        behind = logits.amax(-1) - logits[range(len(output)), output]
        print(f"\n{name}: {int((behind == 0).sum())} of {len(output)} tokens are transformers' first choice")
        assert behind.max() < NEAR_TIE


@pytest.mark.parametrize("quantization", ["none", "int8", "int4"])
@pytest.mark.parametrize("name", MODELS)
def test_sensible_answers_that_speculation_leaves_alone(name, quantization):
    plain = answers(name, quantization=quantization)
    for expected, result in zip(QUESTIONS.values(), plain, strict=True):
        print(f"\n{name}, {quantization}: {result.outputs[0].text!r}")
        assert expected in result.outputs[0].text.lower()
    drafted = answers(name, quantization=quantization, draft="ngram", mode="sd", lookahead=3)
    assert [result.outputs for result in drafted] == [result.outputs for result in plain]


@pytest.mark.parametrize("placed", [{"n_cpu_moe": 24}, {"n_gpu_layers": 6, "n_cpu_moe": 21}])
def test_granite_split_between_the_native_and_torch_back_ends(placed):
    whole = answers(MODELS[0])
    split = answers(MODELS[0], backend="torch", device="cpu", **placed)
    assert [result.outputs[0].text for result in split] == [result.outputs[0].text for result in whole]
