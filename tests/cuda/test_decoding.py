"""Whole models through the CUDA back end."""

import pytest
import torch

from saguaro import LLM, SaguaroError, SamplingParams
from saguaro.ops.reference import TorchBackend
from tests import tiny
from tests.cuda.marks import slow_if_interpreted
from tests.families.cases import USUAL, model_of

PROMPTS = [[1, 2, 3], [9, 8]]
PARAMS = [
    SamplingParams(temperature=0, max_tokens=6, logprobs=1),
    SamplingParams(seed=3, top_k=20, repetition_penalty=1.2, max_tokens=4),
]


@pytest.mark.parametrize("mode", ["ar", slow_if_interpreted("sd"), "ssd"])
def test_every_mode_gives_the_cpus_tokens(backend, small, device, mode):
    with LLM(small, device="cpu") as llm:
        expected = llm.generate(PROMPTS, PARAMS)
    options = {"lookahead": 2, "tree_nodes": 3, "cache_budget": 2, "kv_cache_tokens": 256, "draft_quantization": "none"}
    with LLM(small, small, mode=mode, backend="triton", device=device, draft_device=device, **options) as llm:
        results = llm.generate(PROMPTS, PARAMS)
    assert tiny.ids(results) == tiny.ids(expected)
    assert results[0].outputs[0].cumulative_logprob == pytest.approx(
        expected[0].outputs[0].cumulative_logprob, abs=1e-3
    )
    assert (results[0].stats.accepted_tokens > 0) == (mode != "ar")
    assert (results[0].stats.cache_hits > 0) == (mode == "ssd")


@pytest.mark.parametrize("precision", [{"dtype": "float16"}, {"quantization": "int8"}, {"quantization": "int4"}])
def test_logits_at_lower_precision(backend, small, precision):
    ours, theirs = (
        tiny.all_logits(tiny.runner_for(small, one, **precision), [5, 6, 7]) for one in (backend, TorchBackend())
    )
    torch.testing.assert_close(ours.cpu(), theirs, atol=0.2 if torch.cuda.is_available() else 0.03, rtol=0)


@pytest.mark.parametrize("case", [*USUAL, "gemma4 unified"])
def test_every_family_with_a_tree_and_its_commit(backend, case, tmp_path):
    folder, found = tiny.save(model_of(case), tmp_path), []
    for runner in (tiny.runner_for(folder, backend), tiny.runner_for(folder)):
        table = runner.pool.table()
        table.reserve(4)
        found.append(tiny.forward(runner, [table.span([5, 6, 7], 2, parents=[-1, -1])]).cpu().clone())
        runner.commit([(table, [table.slot(0), table.slot(2)])])
        found.append(tiny.forward(runner, [table.span([8], 1)]).cpu())
    torch.testing.assert_close(found[:2], found[2:], atol=1e-3, rtol=0)


def test_quantised_experts(backend, tmp_path):
    folder = tiny.save(model_of("granite moe, small"), tmp_path)
    ours, theirs = (
        tiny.all_logits(tiny.runner_for(folder, one, quantization="int4"), [5, 6]) for one in (backend, TorchBackend())
    )
    torch.testing.assert_close(ours.cpu(), theirs, atol=0.2 if torch.cuda.is_available() else 0.03, rtol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    "on", [("cuda:0", "cpu", 1), ("cpu", "cuda:0", 1), ("cuda:0", "cuda:1", 1), ("cuda:0", "cuda:0", 2)]
)
def test_placements_on_real_gpus(target, draft, on):
    if torch.cuda.device_count() < 2 and ("cuda:1" in on or on[2] > 1):
        pytest.skip("needs two GPUs")
    params = SamplingParams(seed=1, max_tokens=40)
    with LLM(target, device="cpu") as llm:
        expected = tiny.ids(llm.generate(PROMPTS, params))
    placed = dict(zip(("device", "draft_device", "tensor_parallel_size"), on, strict=True))
    with LLM(target, draft, mode="ssd", kv_cache_tokens=256, **placed) as llm:
        assert tiny.ids(llm.generate(PROMPTS, params)) == expected


def test_the_kernels_need_a_gpu_or_the_interpreter(backend, target, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(SaguaroError, match="needs a CUDA device"):
        LLM(target, backend="triton", device="cpu")
