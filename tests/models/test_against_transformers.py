import json
import random

import pytest
import torch
from safetensors.torch import load_file, save_file

from saguaro import LLM, SamplingParams
from saguaro.models.registry import read_config
from saguaro.ops.cpu import CpuBackend
from saguaro.ops.reference import TorchBackend
from tests import tiny

TOKENS = random.Random(0).choices(range(tiny.VOCAB), k=70)
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 4.0, "original_max_position_embeddings": 256}
CASES = {
    "llama": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "llama3 rope": ("llama", {"rope_parameters": LLAMA3}),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "qwen2": ("qwen2", {}),
    "qwen2 yarn": ("qwen2", {"rope_parameters": YARN, "tie_word_embeddings": True}),
    "yarn, tuned": (
        "qwen3",
        {"rope_parameters": YARN | {"beta_fast": 4, "truncate": False, "mscale": 2, "mscale_all_dim": 1}},
    ),
    "dynamic rope": ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}}),
    "mistral": ("mistral", {"head_dim": 16, "sliding_window": 70}),
    "qwen3": ("qwen3", {"head_dim": 32, "num_key_value_heads": 1}),
    "qwen3 tied": ("qwen3", {"tie_word_embeddings": True, "attention_bias": True}),
}


def assert_matches(model, folder, backend=None, **precision):
    expected = model.float()(torch.tensor([TOKENS])).logits[0]
    actual = tiny.all_logits(tiny.runner_for(folder, backend, **precision), TOKENS)
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("backend", [CpuBackend, TorchBackend])
@pytest.mark.parametrize("case", CASES)
def test_logits(case, backend, tmp_path):
    family, changes = CASES[case]
    model = tiny.random_model(family, **changes)
    assert_matches(model, tiny.save(model, tmp_path), backend())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sharded_half_precision_files(dtype, tmp_path):
    model = tiny.random_model()
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    tiny.save(model, tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_matches(model, tmp_path, dtype="float32")


def test_a_v4_config_saved_by_a_windows_editor(tmp_path):
    model = tiny.random_model(rope_parameters=LLAMA3)
    tiny.save(model, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    scaling = config.pop("rope_parameters")
    config |= {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling, "torch_dtype": config.pop("dtype")}
    del config["head_dim"]
    (tmp_path / "config.json").write_text(json.dumps(config, indent=1), "utf-8-sig", newline="\r\n")
    assert_matches(model, tmp_path)


def test_a_tied_table_stored_as_the_head(tmp_path):
    model = tiny.random_model(tie_word_embeddings=True)
    tiny.save(model, tmp_path)
    tensors = {name: x.clone() for name, x in load_file(tmp_path / "model.safetensors").items()}
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, tmp_path / "model.safetensors")
    assert_matches(model, tmp_path)


def test_a_separate_head_wins_over_a_config_that_says_tied(tmp_path):
    model = tiny.random_model()
    model.config.tie_word_embeddings = True
    tiny.save(model, tmp_path)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    assert_matches(model, tmp_path)


@pytest.mark.parametrize("case", ["llama3 rope", "linear rope", "dynamic rope", "qwen2 yarn", "mistral", "qwen3"])
def test_the_modes_agree(case, tmp_path):
    model = tiny.random_model(CASES[case][0], **CASES[case][1])
    target, draft = tiny.save(model, tmp_path / "target"), tiny.save(tiny.perturbed(model), tmp_path / "draft")
    found = []
    for mode in ("ar", "sd", "ssd"):
        with LLM(target, draft, mode=mode, lookahead=3) as llm:
            found.append(
                llm.generate([TOKENS[:9]] * 2, [SamplingParams(temperature=t, seed=1, max_tokens=50) for t in (0, 1)])
            )
    assert tiny.ids(found[0]) == tiny.ids(found[1]) == tiny.ids(found[2])
    assert all(results[1].stats.accepted_tokens for results in found[1:])


@pytest.mark.parametrize(
    ("config", "positions", "window"),
    [
        ({"model_type": "mistral"}, 131072, 4096),
        ({"model_type": "mistral", "sliding_window": None}, 131072, 0),
        ({"model_type": "mistral", "max_position_embeddings": 4096}, 4096, 0),
        ({"model_type": "qwen2", "sliding_window": 64}, 32768, 0),
        ({"model_type": "qwen2", "sliding_window": 64, "use_sliding_window": True}, 32768, 0),
        ({"model_type": "qwen3", "sliding_window": 64, "use_sliding_window": True, "max_window_layers": 1}, 32768, 64),
        ({"model_type": "qwen3", "rope_scaling": {"type": "yarn", "factor": 4}}, 131072, 0),
    ],
)
def test_the_context_that_a_config_allows(config, positions, window):
    sizes = {
        "hidden_size": 64,
        "num_attention_heads": 32,
        "num_hidden_layers": 2,
        "intermediate_size": 8,
        "vocab_size": 8,
    }
    _, shape = read_config(sizes | config)
    assert (shape.max_positions, shape.window) == (positions, window)
