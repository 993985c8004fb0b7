"""The formats of published checkpoints, and the int8 KV cache, in the GPU kernels."""

from importlib.util import find_spec

import pytest
import torch

from saguaro.kv.batch import Span
from saguaro.ops.reference import TorchBackend
from tests import tiny
from tests.cuda.marks import slow_if_interpreted
from tests.models import quantized_files

SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
TOKENS = [5, 9, 200]

needs_auto_round = pytest.mark.skipif(
    not find_spec("auto_round"), reason="the GPU benchmark's bundle has no room for auto-round"
)
GPTQ_REORDERED = pytest.param("GPTQ reordered", marks=needs_auto_round)
GPTQ_8_BITS = slow_if_interpreted("GPTQ 8 bits", needs_auto_round)


def distance(ours, theirs):
    return float((ours.cpu() - theirs).norm() / theirs.norm())


@pytest.mark.parametrize(
    "name", [GPTQ_REORDERED, GPTQ_8_BITS, "NVFP4A16", *map(slow_if_interpreted, ["FP8 by block", "MXFP4A16"])]
)
def test_a_model_with_experts(backend, name, tmp_path):
    model = quantized_files.write_experts(tmp_path, name, **SMALL)
    runner = tiny.runner_for(tmp_path, backend)
    ours = tiny.all_logits(runner, TOKENS).clone()
    assert distance(ours, model(torch.tensor([TOKENS])).logits[0]) < 0.02
    assert torch.equal(tiny.forward(runner, [Span(TOKENS[2:], 2, [0], 1)]), ours[2:])


@pytest.mark.parametrize("name", [GPTQ_REORDERED, "int4 with zero points", "int8", "plain FP8", "ModelOpt", "MXFP4A16"])
def test_the_card_holds_the_stored_weights_at_their_size(backend, name, tmp_path):
    from saguaro.checkpoints.sources import open_model
    from saguaro.models.blocks.weights import Name

    quantized_files.write(
        tiny.random_model("qwen3", hidden_size=256, head_dim=64, intermediate_size=128, **SMALL), tmp_path, name, 128
    )
    blocks = open_model(str(tmp_path)).tensor(Name("ffn_up", 0))
    matrix = backend.matrix(blocks)
    identity = matrix.in_stored_order(torch.eye(256, device=backend.device))
    held = matrix.channels(torch.arange(128, device=backend.device)) @ identity.T
    torch.testing.assert_close(held.cpu(), torch.from_numpy(blocks.dequantize()), rtol=1e-6, atol=0)
    assert matrix.nbytes <= 1.07 * 128 * 256 * blocks.encoding.bits_per_weight / 8


def test_an_int8_kv_cache(backend, small):
    found = []
    for own in (backend, TorchBackend(), None):
        runner = tiny.runner_for(small, own, kv_cache_dtype="int8")
        table = runner.pool.table()
        table.reserve(4)
        in_tree = tiny.forward(runner, [table.span([5, 6, 7], 2, parents=[-1, -1])]).cpu().clone()
        runner.commit([(table, [table.slot(0), table.slot(2)])])
        after_commit = tiny.forward(runner, [table.span([8], 1)]).cpu().clone()
        found.append(torch.cat([in_tree[1:], after_commit]))
        if own is backend:
            assert runner.caches.by_layer[0].codes.dtype == torch.int8
            assert torch.equal(tiny.all_logits(runner, [5, 7, 8])[1:].cpu(), found[0])
    on_card, reference, on_cpu = found
    assert distance(on_card, reference) < 0.01
    assert distance(on_cpu, reference) < 1e-3
