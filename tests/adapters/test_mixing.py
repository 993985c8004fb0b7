"""Adapters share one base and one batch, and nothing else."""

import json
from dataclasses import replace

import pytest

from saguaro import LLM, SaguaroError, SamplingParams
from saguaro.config import Settings
from tests.adapters.writing import adapted
from tests.server.conftest import serving

PROMPT = list(range(5, 45))
PARAMS = SamplingParams(seed=2, max_tokens=24, ignore_eos=True, logprobs=0)


@pytest.fixture(scope="module")
def modules(oracle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    kinds = {"a": {}, "b": {"r": 16, "target_modules": ["v_proj"]}, "c": {"modules_to_save": ["lm_head", "norm"]}}
    for seed, (name, options) in enumerate(kinds.items()):
        adapted(oracle, folder / name, seed, **options)
    return {name: str(folder / name) for name in kinds}


def solo(target, lora, **options):
    with LLM(target, lora=lora, mode="ar", **options) as llm:
        return llm.generate(PROMPT, PARAMS)[0].outputs[0]


@pytest.mark.parametrize(("mode", "quantization"), [("ar", "int8"), ("sd", "none"), ("ssd", "none")])
def test_three_adapters_and_the_base_in_one_batch(target, draft, modules, mode, quantization):
    names = [None, *modules]
    expected = [solo(target, modules.get(name), quantization=quantization) for name in names]
    assert len({tuple(output.token_ids) for output in expected}) == 4
    with LLM(target, draft, mode=mode, lora_modules=modules, quantization=quantization) as llm:
        for cached in (0, 32):
            results = llm.generate([PROMPT] * 4, [replace(PARAMS, lora_name=name) for name in names])
            assert [result.outputs[0] for result in results] == expected
            assert [result.num_cached_tokens for result in results] == [cached] * 4
        with pytest.raises(SaguaroError, match="none of the lora_modules"):
            llm.generate(PROMPT, replace(PARAMS, lora_name="d"))


def test_a_request_chooses_by_its_model(target, modules):
    settings = Settings(target, mode="ar", lora_modules=modules)
    with serving(settings) as served:
        assert [model.id for model in served.client.models.list()] == ["tiny", *modules]
        for name in ("b", "tiny"):
            more = {"seed": 2, "max_tokens": 24, "extra_body": {"ignore_eos": True}}
            reply = served.client.completions.create(model=name, prompt=PROMPT, **more)
            assert (reply.model, reply.choices[0].text) == (name, solo(target, modules.get(name)).text)


def test_results_of_another_adapter_are_not_taken_up(target, modules, saguaro, tmp_path):
    (tmp_path / "in.jsonl").write_text(json.dumps({"prompt": "Hi"}))
    common = ["generate", target, "--mode", "ar", "--max-tokens", 2, "--prompts", tmp_path / "in.jsonl"]
    common += ["--output", tmp_path / "out.jsonl"]
    assert [saguaro(*common, "--lora", modules[name])[0] for name in "aab"] == [0, 0, 1]
