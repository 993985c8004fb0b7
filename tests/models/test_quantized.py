"""GPTQ, AWQ, compressed-tensors, FP8 and FP4, against the libraries that write them."""

import functools
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from saguaro import LLM, SaguaroError, SamplingParams
from saguaro.checkpoints.precision import Precision
from saguaro.checkpoints.sources import open_model
from saguaro.models.blocks.weights import Name
from saguaro.ops import _native
from saguaro.ops.cpu import CpuBackend
from saguaro.ops.cpu_layout import pack
from saguaro.ops.reference import TorchBackend
from tests import tiny
from tests.models import quantized_files
from tests.models.quantized_files import FORMATS
from tests.ops.test_products import on_rows

SIZES = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 32, "initializer_range": 0.1}
TOKENS = [5, 9, 200, 31, 7]
DOWN = Name("ffn_down", 1)
ONE_OF_EACH_KERNEL = ("GPTQ reordered", "GPTQ 8 bits", "FP8 by block", "NVFP4A16")


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @functools.cache
    def write(name):
        folder = tmp_path_factory.mktemp("quantized")
        tiny.byte_tokenizer().save_pretrained(folder)
        return folder, quantized_files.write(tiny.random_model(**SIZES), folder, name, group=64)

    return write


def distance(ours, theirs):
    return float((ours - theirs).norm() / theirs.norm())


@pytest.mark.parametrize("name", FORMATS)
def test_the_weights_are_the_librarys(written, name):
    folder, model = written(name)
    blocks, expected = open_model(str(folder)).tensor(DOWN), model.model.layers[1].mlp.down_proj.weight
    # The library rounds NVFP4's product to bfloat16.
    tolerance = 2**-7 if name in ("NVFP4A16", "ModelOpt") else 0
    torch.testing.assert_close(torch.from_numpy(blocks.dequantize()), expected, atol=0, rtol=tolerance)
    logits = model(torch.tensor([TOKENS])).logits[0]
    assert distance(tiny.all_logits(tiny.runner_for(folder, TorchBackend()), TOKENS), logits) < max(1e-5, tolerance)
    # The CPU kernels round each row's inputs to 8 bits, except against FP8.
    for isa in _native.instruction_sets():
        ours = tiny.all_logits(tiny.runner_for(folder, CpuBackend(isa=isa)), TOKENS)
        assert distance(ours, logits) < (1e-3 if "FP8" in name else 0.03)


def test_a_negative_scale_of_nvfp4_keeps_its_sign(written, tmp_path):
    folder, _ = written("NVFP4A16")
    shutil.copytree(folder, tmp_path / "negated")
    stored = load_file(folder / "model.safetensors")
    stored["model.layers.1.mlp.down_proj.weight_scale"].view(torch.uint8).bitwise_xor_(128)
    save_file(stored, tmp_path / "negated" / "model.safetensors")
    usual, negated = (open_model(str(own)).tensor(DOWN) for own in (folder, tmp_path / "negated"))
    assert torch.equal(on_rows(CpuBackend(), negated, lambda ops, rows: rows), -torch.from_numpy(usual.dequantize()))


@pytest.mark.parametrize("name", FORMATS)
def test_the_weights_keep_their_size(written, name):
    folder, _ = written(name)
    stored = load_file(folder / "model.safetensors")
    in_file = sum(own.nbytes for key, own in stored.items() if ".1.mlp.down_proj." in key)
    checkpoint = open_model(str(folder))
    held = pack(checkpoint.tensor(DOWN), None).panels.nbytes
    assert held <= 1.07 * in_file
    assert held == pytest.approx(Precision().tensor_bytes(checkpoint)[DOWN], rel=0.01)


@pytest.mark.parametrize("name", ONE_OF_EACH_KERNEL)
@pytest.mark.parametrize("cut", [range(96), range(96, 192), range(64, 192), range(40, 90)])
def test_a_ranks_share_has_the_same_weights(written, name, cut):
    checkpoint = open_model(str(written(name)[0]))
    expected = checkpoint.tensor(DOWN).dequantize()[:, cut.start : cut.stop]
    share = checkpoint.tensor(DOWN, None, [cut])
    np.testing.assert_array_equal(share if isinstance(share, torch.Tensor) else share.dequantize(), expected)
    backend = CpuBackend()
    table = backend.matrix(share)
    looked_up = backend.compile(lambda ops: ops.embed(table))(tiny.Batch.of([tiny.Span([3, 100], 0, [0], 2)], 16))
    np.testing.assert_allclose(looked_up.logits, expected[[3, 100]], rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("name", ONE_OF_EACH_KERNEL)
def test_as_target_and_draft_every_mode_gives_one_text(written, name):
    folder, params = str(written(name)[0]), SamplingParams(seed=1, max_tokens=24, ignore_eos=True)
    with LLM(folder, mode="ar") as plain, LLM(folder, folder, mode="sd", tree_nodes=9, lookahead=3) as drafting:
        results = drafting.generate([TOKENS, [1] * 40], params)
        assert tiny.ids(results) == [tiny.ids(plain.generate([prompt], params))[0] for prompt in (TOKENS, [1] * 40)]
    assert results[0].stats.accepted_tokens > 12


def test_two_ranks_run_reordered_groups(written):
    folder, params = str(written("GPTQ reordered")[0]), SamplingParams(max_tokens=1, prompt_logprobs=0)
    found = []
    for ranks in (1, 2):
        with LLM(folder, tensor_parallel_size=ranks) as llm:
            [result] = llm.generate([TOKENS], params)
        found.append([own[token].logprob for token, own in zip(TOKENS[1:], result.prompt_logprobs[1:], strict=True)])
    assert found[1] == pytest.approx(found[0], abs=0.1)


@pytest.mark.parametrize("name", ONE_OF_EACH_KERNEL)
def test_experts(name, tmp_path):
    model = quantized_files.write_experts(tmp_path, name)
    ours = tiny.all_logits(tiny.runner_for(tmp_path), TOKENS)
    assert distance(ours, model(torch.tensor([TOKENS])).logits[0]) < 0.03


def test_a_zero_point_of_zero_in_the_first_version(written, tmp_path):
    """Writers take one off each in a whole word, so it borrows from the next."""
    folder, _ = written("GPTQ v2")
    tensors = load_file(folder / "model.safetensors")
    found = []
    for packing, less in (("gptq_v2", 0), ("gptq", 0x11111111)):
        own = tmp_path / packing
        changed = {key: (one & ~0xF0F) - less for key, one in tensors.items() if key.endswith("qzeros")}
        tiny.random_model(**SIZES).config.save_pretrained(own)
        save_file(tensors | changed, own / "model.safetensors")
        quantized_files.describe(own, {"quant_method": "gptq", "checkpoint_format": packing, "group_size": 64})
        found.append(open_model(str(own)).tensor(DOWN))
    assert not found[0].zero_points[0].any()
    np.testing.assert_array_equal(found[1].dequantize(), found[0].dequantize())


def _weights(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": weights}}}


@pytest.mark.parametrize(
    ("described", "name"),
    [
        ({"quant_method": "bitsandbytes"}, "as bitsandbytes"),
        ({"quant_method": "exl2"}, "as exl2"),
        ({"quant_method": "gptq", "bits": 3}, "GPTQ of 3 bits"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "GPTQ in the layout marlin"),
        ({"quant_method": "gptq", "group_size": 16}, "groups of 16"),
        ({"quant_method": "awq", "version": "GEMV"}, "AWQ in the layout gemv"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "FP8 of the type e5m2"),
        ({"quant_algo": "W4A8_AWQ"}, "as W4A8_AWQ"),
        (_weights(num_bits=2), "int2"),
        (_weights(num_bits=4) | {"format": "marlin-24"}, "marlin-24"),
        (_weights(num_bits=4) | {"transform_config": {"config_groups": {}}}, "rotations"),
    ],
)
def test_what_is_not_built_is_refused_from_the_config_alone(described, name, tmp_path):
    tiny.random_model().config.save_pretrained(tmp_path)
    quantized_files.describe(tmp_path, described)
    with pytest.raises(SaguaroError, match=name):
        open_model(str(tmp_path))


@pytest.mark.parametrize("name", ["GPTQ reordered", "AWQ", "int4 with zero points", "plain FP8", "NVFP4A16"])
def test_a_lost_or_misshapen_tensor_is_named(written, name, tmp_path):
    folder, _ = written(name)
    tensors = load_file(folder / "model.safetensors")
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    for key in [key for key in tensors if ".1.mlp.down_proj." in key]:
        without = {other: own for other, own in tensors.items() if other != key}
        for damaged in (without, without | {key: tensors[key].flatten().repeat(7)[:11].clone()}):
            save_file(damaged, tmp_path / "model.safetensors")
            with pytest.raises(SaguaroError, match="down_proj"):
                open_model(str(tmp_path)).fetch(lambda: None)
