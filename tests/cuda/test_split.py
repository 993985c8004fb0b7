"""Models that lie partly on the CPU's kernels and partly on another back end."""

import pytest
import torch

from saguaro import LLM, SamplingParams
from saguaro.checkpoints.loader import load_decoder
from saguaro.checkpoints.precision import Precision
from saguaro.checkpoints.sources import open_model
from saguaro.kv.batch import Span
from saguaro.launch.split_options import splits_by_size
from saguaro.models.split import Split
from saguaro.ops.cpu import CpuBackend
from saguaro.ops.reference import TorchBackend
from saguaro.runtime.runner import Runner
from saguaro.runtime.split.host_stage import HostStage
from tests import tiny
from tests.cuda.marks import slow_if_interpreted
from tests.families.cases import USUAL, model_of

KINDS = {"dense": "granite, biased", "experts": "granite moe, small", "windows": "gemma3", "delta net": "qwen3.5"}


def split_runner(folder, backend, split):
    host, whole = CpuBackend(), tiny.runner_for(folder)
    decoder = load_decoder(open_model(folder), backend, Precision(), split=split, host=host)
    return Runner(decoder, backend, whole.pool, host=host)


def tree_then_commit(runner):
    table = runner.pool.table()
    table.reserve(6)
    assert len(runner.forward([table.span([3], 0)])) == 0
    runner.commit([(table, [table.slot(0)])])
    in_tree = tiny.forward(runner, [table.span([5, 6, 7], 2, parents=[-1, -1])]).cpu().clone()
    runner.commit([(table, [table.slot(1), table.slot(3)])])
    return torch.cat([in_tree, tiny.forward(runner, [table.span([8], 1)]).cpu()])


@pytest.mark.parametrize("case", [*USUAL, "gemma4 unified"])
def test_every_split_of_every_family_matches_the_reference(case, tmp_path):
    folder = tiny.save(model_of(case), tmp_path)
    expected = tree_then_commit(tiny.runner_for(folder, TorchBackend()))
    architecture = open_model(folder).architecture
    for split in [*splits_by_size(architecture)[:-1], Split(host_head=True), Split(len(architecture.layers), 0, True)]:
        found = tree_then_commit(split_runner(folder, TorchBackend(), split))
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0, msg=str(split))


@pytest.mark.parametrize("kind", ["experts", *map(slow_if_interpreted, ["dense", "windows", "delta net"])])
def test_with_the_gpu_kernels_every_mode_gives_one_text(backend, device, kind, small, tmp_path):
    folder = tiny.save(model_of(KINDS[kind]), tmp_path)
    layers = len(open_model(folder).architecture.layers)
    split = Split(0, layers) if kind == "experts" else Split(layers // 2)
    expected = tree_then_commit(tiny.runner_for(folder, TorchBackend()))
    torch.testing.assert_close(tree_then_commit(split_runner(folder, backend, split)), expected, atol=1e-3, rtol=0)

    placed = {"n_gpu_layers": layers - split.host_layers, "n_cpu_moe": split.host_experts}
    options = {"backend": "triton", "device": device, "lookahead": 2, "cache_budget": 2, "kv_cache_tokens": 256}
    texts = []
    for mode, draft in (("ar", None), ("sd", small), ("ssd", small)):
        with LLM(folder, draft, mode=mode, **placed, **options) as llm:
            assert llm._parts.layout.target.split == split
            [result] = llm.generate([[1, 2, 3]], SamplingParams(seed=3, max_tokens=4, logprobs=0))
        texts.append((result.outputs[0].token_ids, result.outputs[0].cumulative_logprob))
    assert texts[0] == texts[1] == texts[2]


@pytest.mark.parametrize(("split", "crossings"), [(Split(1), 1), (Split(1, 2), 2), (Split(0, 2), 3), (Split(2), 1)])
def test_a_pass_crosses_no_more_often_than_its_placement_needs(split, crossings, tmp_path, monkeypatch):
    """The embedding is the CPU's too, since it is not the head."""
    folder = tiny.save(
        tiny.random_model("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32), tmp_path
    )
    runner, calls, work = split_runner(folder, TorchBackend(), split), [], HostStage._work
    monkeypatch.setattr(HostStage, "_work", lambda *arguments: calls.append(work(*arguments)))
    runner.forward([Span([1, 2], 0, [0], 1)])
    assert len(calls) == crossings


@pytest.mark.parametrize("split", [slow_if_interpreted(Split(0, 1, True))])
def test_the_self_check_passes_and_leaves_the_cpus_caches_alone(backend, device, chunk, split, tmp_path, monkeypatch):
    from saguaro.ops.cuda import tuner
    from saguaro.ops.cuda.backend import CudaBackend

    monkeypatch.setattr(tuner, "BUDGET_S", 0)
    monkeypatch.setattr(CpuBackend, "replay", lambda *arguments: pytest.fail("the check ran the CPU's part"))
    checking, lines = CudaBackend(device, checks=True), []
    checking.report = lines.append
    split_runner(tiny.save(model_of(KINDS["experts"]), tmp_path), checking, split)
    assert "equal bits: in a prompt, in a tree, alone" in lines
