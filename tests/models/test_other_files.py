"""What lies beside a model's weights, or among them, and is no part of a plain model."""

import json
import os
import shutil
import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file

from saguaro import SaguaroError
from saguaro.checkpoints.gguf.names import pick
from saguaro.checkpoints.sources import open_model
from saguaro.machine.hardware import Hardware
from tests import tiny
from tests.models.test_refusals import configure


@pytest.fixture
def folder(target, tmp_path):
    return shutil.copytree(target, tmp_path / "copy")


@pytest.mark.parametrize(
    "other",
    ["dflash-m-Q8_0", "eagle3-m-Q8_0", "dspark-m-Q8_0", "sub/m-DFlash-Q8_0", "imatrix", "m.imatrix", "imatrix_unsloth"],
)
def test_a_head_or_an_imatrix_is_no_second_model(other):
    for wanted in (None, "Q8_0", "m-Q8_0"):
        assert pick(["m-Q8_0.gguf", f"{other}.gguf"], wanted) == ["m-Q8_0.gguf"]


@pytest.mark.parametrize("name", ["m-imatrix-IQ4_XS.gguf", "m-Q4_K_M-imatrix.gguf"])
def test_a_model_that_was_quantised_with_an_imatrix_is_one(name):
    assert pick([name, "imatrix.gguf"], None) == [name]


@pytest.mark.parametrize(
    ("described", "name"),
    [({"quant_algo": "MXFP8"}, "MXFP8"), ({"bits": 4, "group_size": 64}, "mlx"), ({"ignore": ["a"]}, "a format that")],
)
def test_a_quantised_format_is_called_by_its_name(folder, described, name):
    configure(quantization_config=described)(folder)
    with pytest.raises(SaguaroError, match=f"already quantised, as {name}.*16-bit release, if it has one"):
        open_model(str(folder))


def test_a_model_with_only_its_kv_cache_quantised_runs(folder):
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"kv_cache_quant_algo": "FP8"}}))
    assert not open_model(str(folder)).quantized_encodings()


@pytest.mark.parametrize(
    ("name", "value", "is_refused"),
    [
        ("q_proj.bias", 1, True),
        ("q_norm.weight", 1, True),
        ("q_proj.bias", 0, False),
        ("rotary_emb.inv_freq", 1, False),
    ],
)
def test_a_tensor_that_would_be_left_out(folder, name, value, is_refused):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    save_file(tensors | {f"model.layers.0.self_attn.{name}": value * torch.ones(48)}, folder / "model.safetensors")
    if is_refused:
        with pytest.raises(SaguaroError, match=f"holds the tensor .*{name}"):
            open_model(str(folder)).fetch(lambda: None)
    else:
        assert tiny.all_logits(tiny.runner_for(folder), [1]).isfinite().all()


@pytest.mark.parametrize(("reply", "slow"), [(b"6\n", 4), (b"", 0)])
def test_the_efficiency_cores_of_a_simulated_mac(reply, slow, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 10)
    monkeypatch.setattr(subprocess, "run", lambda command, **options: subprocess.CompletedProcess(command, 0, reply))
    assert [core.efficient for core in Hardware.detect().cores] == [False] * (10 - slow) + [True] * slow
