"""Whatever the target can do alone, it can do with a draft."""

import logging

import pytest
import torch

from saguaro import LLM, SamplingParams
from tests import tiny

SAMPLED = SamplingParams(max_tokens=60, seed=1, ignore_eos=True)


def test_the_start_says_whether_the_tokenizers_differ(target, oracle, draft, tmp_path, caplog):
    other = tiny.save(oracle, tmp_path, tiny.byte_tokenizer(swap=(40, 50)))
    with caplog.at_level(logging.INFO, "saguaro"):
        LLM(target, draft, mode="sd", lookahead=1).close()
        assert "differs" not in caplog.text
        LLM(target, other, mode="sd", lookahead=1).close()
    assert f"The tokenizer of {other} differs from the target's" in caplog.text


@pytest.mark.parametrize("mode", ["sd", "ssd"])
@pytest.mark.parametrize("padded_role", ["model", "draft"])
def test_vocabularies_that_differ_in_padding(target, tmp_path, padded_role, mode):
    pair = {"model": target, "draft": target, padded_role: tiny.save(tiny.random_model(vocab_size=320), tmp_path)}
    last = 319 if padded_role == "model" else tiny.VOCAB - 1
    params = SamplingParams(max_tokens=60, seed=1, logit_bias={last: 5}, repetition_penalty=1.1, ignore_eos=True)
    with LLM(pair["model"]) as alone, LLM(**pair, mode=mode, lookahead=3, backup="draft") as llm:
        [result] = llm.generate([1, last], params)
        assert [result.outputs[0].token_ids] == tiny.ids(alone.generate([1, last], params))
    assert last in result.outputs[0].token_ids
    assert result.stats.drafted_tokens > 50


@pytest.mark.parametrize("mode", ["sd", "ssd"])
def test_a_draft_with_a_shorter_context(target, plain, tmp_path, mode):
    short = tiny.save(tiny.random_model(max_position_embeddings=24), tmp_path)
    with LLM(target, short, mode=mode) as llm:
        prompts = [[1] * 5, [2] * 100]
        results = llm.generate(prompts, SAMPLED)
    assert tiny.ids(results) == tiny.ids(plain.generate(prompts, SAMPLED))
    assert results[0].stats.accepted_tokens > 0


def test_each_model_keeps_its_own_dtype_and_half_precision_changes_no_token(tmp_path):
    big = tiny.save(tiny.random_model().to(torch.bfloat16), tmp_path / "target")
    small = tiny.save(tiny.random_model().to(torch.float16), tmp_path / "draft")
    greedy = SamplingParams(temperature=0, max_tokens=128, ignore_eos=True)
    with LLM(big) as alone, LLM(big, small, mode="sd", draft_quantization="none") as llm:
        assert tiny.ids(llm.generate("a", greedy)) == tiny.ids(alone.generate("a", greedy))
