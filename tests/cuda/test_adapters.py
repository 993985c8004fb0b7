"""Adapters in the GPU kernels."""

from dataclasses import replace

from saguaro import LLM
from tests import tiny
from tests.adapters.writing import adapted
from tests.logprobs import SCORED, assert_as_oracle

SHORT = replace(SCORED, max_tokens=2)


def test_adapters_mix_and_give_pefts_numbers(backend, device, tmp_path):
    model = tiny.random_model(num_hidden_layers=1)
    base = tiny.save(model, tmp_path / "base")
    wholes = {
        "a": adapted(model, tmp_path / "a", 0, target_modules=["q_proj", "up_proj", "embed_tokens"]),
        "b": adapted(model, tmp_path / "b", 1, target_modules=["down_proj"], modules_to_save=["lm_head"]),
        None: model,
    }
    modules = {name: tmp_path / name for name in "ab"}
    with LLM(base, mode="ar", backend="triton", device=device, lora_modules=modules, max_model_len=64) as llm:
        params = [replace(SHORT, lora_name=name) for name in wholes]
        together = llm.generate([[1, 2, 3]] * 3, params)
        assert llm.generate([1, 2, 3], params[2])[0].outputs == together[2].outputs
    for result, whole in zip(together, wholes.values(), strict=True):
        assert_as_oracle(result, lambda ids, whole=whole: whole(ids).logits[0], 0.02)
