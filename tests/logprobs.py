"""Compares an engine's answer with an oracle's logits."""

import pytest
import torch

from saguaro import SamplingParams

SCORED = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0, prompt_logprobs=0)


def assert_as_oracle(result, logits_of, tolerance=2e-3):
    """`logits_of` takes the tokens of the prompt and the output, and gives a row for each."""
    tokens = result.prompt_token_ids + result.outputs[0].token_ids
    expected = logits_of(torch.tensor([tokens])).log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]
    scores = result.prompt_logprobs[1:] + result.outputs[0].logprobs
    found = [own[token].logprob for own, token in zip(scores, tokens[1:], strict=True)]
    assert found == pytest.approx(expected.tolist(), abs=tolerance)
