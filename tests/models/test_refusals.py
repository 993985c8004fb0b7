"""A bad model gets one clear error, and leaves no child behind."""

import json
import shutil

import psutil
import pytest
from safetensors.torch import load_file, save_file

from saguaro import LLM, SaguaroError
from tests import tiny


def configure(**changes):
    def edit(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


def truncate(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


def drop_tensor(folder):
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    del tensors["model.norm.weight"]
    save_file(tensors, folder / "model.safetensors")


def lose_a_shard(folder):
    (folder / "model.safetensors").unlink()
    tiny.random_model().save_pretrained(folder, max_shard_size="40KB")
    next(folder.glob("model-00002-*")).unlink()


def keep_only_an_adapter(folder):
    (folder / "config.json").rename(folder / "adapter_config.json")
    (folder / "model.safetensors").rename(folder / "adapter_model.safetensors")


POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
DAMAGE = {
    "architecture 'gpt2' is not supported": configure(model_type="gpt2"),
    "rope type 'longrope'": configure(rope_parameters={"rope_type": "longrope"}),
    "bad setting: 'low_freq_factor'": configure(rope_parameters={"rope_type": "llama3"}),
    "whole number for hidden_size": configure(hidden_size="wide"),
    "mixtures of experts are not supported in the architecture 'llama'": configure(num_local_experts=8),
    "only plain LoRA.*merge_and_unload": keep_only_an_adapter,
    "model.safetensors is a Git LFS pointer.*git lfs pull": lambda folder: (folder / "model.safetensors").write_text(
        POINTER
    ),
    "tokenizer.json is a Git LFS pointer": lambda folder: (folder / "tokenizer.json").write_text(POINTER),
    "truncated or damaged; fetch it again": lambda folder: (folder / "model.safetensors").write_bytes(
        b"\xff" * 7 + b"\0{}"
    ),
    "pickles such as .bin are never read": lambda folder: (folder / "model.safetensors").rename(
        folder / "pytorch_model.bin"
    ),
    "already quantised, as hqq.*use a GGUF": configure(quantization_config={"quant_method": "hqq"}),
    "config.json implies": configure(intermediate_size=80),
    "too large for the memory": configure(intermediate_size=2**31),
    "truncated or damaged": truncate,
    "lack the tensor model.norm.weight": drop_tensor,
    "model-00002-.* is missing": lose_a_shard,
    "model.safetensors is missing": lambda folder: (folder / "model.safetensors").unlink(),
    "config.json is not valid JSON": lambda folder: (folder / "config.json").write_text("{"),
    "cannot read .*config.json": lambda folder: (folder / "config.json").unlink(),
    "no tokenizer.json": lambda folder: (folder / "tokenizer.json").unlink(),
    "cannot read the tokenizer": lambda folder: (folder / "tokenizer.json").write_text("{}"),
}


@pytest.mark.parametrize("role", ["model", "draft"])
@pytest.mark.parametrize("message", DAMAGE)
def test_damaged_checkpoint(message, role, target, tmp_path):
    folder = shutil.copytree(target, tmp_path / "copy")
    DAMAGE[message](folder)
    before = psutil.Process().children()
    with pytest.raises(SaguaroError, match=message):
        LLM(**{"model": target, "draft": target, role: folder}, mode="ssd")
    assert psutil.Process().children() == before


def test_a_path_that_does_not_exist(tmp_path):
    with pytest.raises(SaguaroError, match="no such folder"):
        LLM(tmp_path / "absent")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lookahed": 3}, "unknown option 'lookahed'; did you mean 'lookahead'"),
        ({"mode": "fast"}, "mode must be one of auto, ar, sd, ssd, not 'fast'"),
        ({"mode": "ssd"}, "needs a draft"),
        ({"threads": 0}, "threads must be a whole number from 1"),
        ({"device": "cuda:99"}, "no device cuda:99"),
        ({"max_model_len": 5000}, "the model has 1024 positions"),
    ],
)
def test_bad_options(target, options, message):
    with pytest.raises(SaguaroError, match=message):
        LLM(target, **options)
