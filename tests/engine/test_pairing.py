"""Whatever the target can do alone, it can do with a draft."""

import pytest
import torch

from saguaro import LLM, SaguaroError, SamplingParams
from tests import tiny

SAMPLED = SamplingParams(max_tokens=60, seed=1, ignore_eos=True)


def test_tokenizers_that_differ_are_named(target, oracle, tmp_path):
    other = tiny.save(oracle, tmp_path, tiny.byte_tokenizer(swap=(40, 50)))
    with pytest.raises(SaguaroError, match="token 40 is 'I' in the target and 'S' in the draft"):
        LLM(target, other)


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
