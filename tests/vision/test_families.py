"""Each family that sees gives transformers' log-probabilities, and the same tokens however it is run."""

from dataclasses import replace

import pytest

from saguaro import LLM, SamplingParams
from tests import tiny
from tests.logprobs import SCORED, assert_as_oracle
from tests.vision.models import CASES, VOCAB, picture, question, seeing

TWO = question("Is ", picture(0), " like ", picture(1, 24, 48), "?")
NO_IMAGE_TOKENS = {"logit_bias": {264: -100}}


def check(case, model, **options):
    tokens, tensors = seeing(case).inputs(TWO)
    with LLM(model, mode="ar", **options) as llm:
        [result] = llm.chat(TWO, replace(SCORED, **NO_IMAGE_TOKENS))
    assert result.prompt_token_ids == tokens
    assert_as_oracle(result, lambda ids: seeing(case).logits(ids, tensors))


@pytest.mark.parametrize("case", CASES)
def test_two_images_in_a_prompt(case, saved):
    check(case, saved(case))


@pytest.mark.parametrize(
    ("case", "options"), [("gemma3", {"backend": "torch"}), ("qwen3-vl", {"tensor_parallel_size": 2})]
)
def test_with_the_reference_ops_and_on_two_ranks(case, options, saved):
    check(case, saved(case), **options)


@pytest.mark.parametrize(
    ("case", "mode"), [("gemma3", "sd"), ("gemma4 large", "ar"), ("qwen3.5", "sd"), ("idefics3", "ssd")]
)
def test_the_same_tokens_in_any_mode_batch_and_cache_state(case, mode, saved, tmp_path):
    chats = [TWO, question("Is ", picture(2), " like ", picture(1, 24, 48), "?"), question("Is " * 70, picture(0))]
    chats += [question("Is it text?"), question("Is ", picture(0), " red?")]
    params = SamplingParams(seed=1, max_tokens=20, ignore_eos=True, logprobs=0)
    with LLM(saved(case), mode="ar", enable_prefix_caching=False) as llm:
        expected = [llm.chat(chat, params)[0].outputs[0] for chat in chats]
    assert expected[0] != expected[1]
    draft = tiny.save(tiny.random_model(vocab_size=VOCAB), tmp_path / "draft", seeing(case).tokenizer)
    for _ in range(2):
        with LLM(saved(case), draft, mode=mode, tree_nodes=6, prompt_cache=tmp_path / "cache") as llm:
            results = llm.chat(chats, params)
        assert [result.outputs[0] for result in results] == expected
    assert results[0].num_cached_tokens > len(results[0].prompt_token_ids) - 24


def test_a_second_question_runs_neither_the_tower_nor_the_images_rows_again(saved, monkeypatch):
    params = SamplingParams(max_tokens=4, ignore_eos=True)
    with LLM(saved("qwen3-vl"), saved("qwen3-vl"), mode="sd", lookahead=2) as llm:
        reader = llm._parts.input_processor.image_reader
        llm.chat(question("Text"), params)
        assert reader._tower is None
        llm.chat(question(picture(0, 64, 64), "What is it?"), params)
        monkeypatch.setattr(reader.tower, "features", None)
        assert llm.chat(question(picture(0, 64, 64), "Is it red?"), params)[0].num_cached_tokens == 64


def test_a_text_draft_reads_the_text_around_an_image(saved, monkeypatch):
    from saguaro.drafters.paged import PagedDrafter

    read, usual = [], PagedDrafter._read_of
    monkeypatch.setattr(PagedDrafter, "_read_of", lambda *given: (read.append(usual(*given)), read[-1])[1])
    with LLM(saved("mistral3"), saved("mistral3"), mode="sd", lookahead=2) as llm:
        llm.chat(TWO, SamplingParams(max_tokens=3, ignore_eos=True))
        text = llm.get_tokenizer().decode([token for _, span in read for token in span.tokens])
    assert text.startswith("<s>[user]Is [IMG_END] like [IMG_END]?[assistant")
