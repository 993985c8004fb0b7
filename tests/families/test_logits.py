"""Every family's safetensors against transformers."""

import dataclasses
import json
import logging
import random
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from saguaro import LLM, SaguaroError
from saguaro.models.config import Config
from saguaro.models.registry import all_families, find_family, read_config
from saguaro.ops import _native
from saguaro.ops.cpu import CpuBackend
from saguaro.ops.reference import TorchBackend
from tests import tiny
from tests.families.cases import CASES, USUAL, logits_of, model_of, wrapped

TOKENS = random.Random(0).choices(range(tiny.VOCAB), k=70)


def assert_matches(model, path, backend=None):
    actual = tiny.all_logits(tiny.runner_for(path, backend), TOKENS)
    torch.testing.assert_close(actual, logits_of(model, TOKENS), atol=3e-4, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_logits(case, folder_of, caplog):
    for backend in (TorchBackend(), *(CpuBackend(2, isa=isa) for isa in _native.instruction_sets())):
        assert_matches(model_of(case), folder_of(case), backend)
    assert not [record for record in caplog.records if record.name.startswith("saguaro")]


def test_every_family_has_two_cases():
    tested = [find_family(kind, lambda one: one.model_types).describe for kind, _ in CASES.values()]
    older = {"llama", "qwen2", "qwen3", "qwen3_vl_moe"}  # see tests/models, and test_qwen3_vl_moe.py
    assert all(tested.count(one.describe) >= 2 for one in all_families() if one.model_types[0] not in older)


@pytest.mark.parametrize("case", USUAL)
def test_eight_bits_stay_near(case, folder_of):
    # The texts are short, since rounding may change a row's experts, and with them all that follows.
    texts, runner = (
        [TOKENS[start : start + 2] for start in range(20)],
        tiny.runner_for(folder_of(case), quantization="int8"),
    )
    actual = torch.cat([tiny.all_logits(runner, text) for text in texts])
    expected = torch.cat([logits_of(model_of(case), text) for text in texts])
    assert 0 < ((actual - expected).norm(dim=1) / expected.norm(dim=1)).quantile(0.25) < 0.06


@pytest.mark.parametrize("case", ["qwen3 moe", "granite moe", "qwen3.5 moe", "lfm2 moe"])
def test_experts_as_transformers_holds_them_in_memory(case, folder_of, tmp_path):
    shutil.copytree(folder_of(case), tmp_path, dirs_exist_ok=True)
    save_file({name: x.clone() for name, x in model_of(case).state_dict().items()}, tmp_path / "model.safetensors")
    assert_matches(model_of(case), tmp_path)


TINY_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}


@pytest.mark.parametrize(
    ("case", "model_type", "vision"),
    [
        ("qwen3.5", "qwen3_5", QWEN_VISION),
        ("qwen3.5 moe", "qwen3_5_moe", QWEN_VISION),
        ("gemma3", "gemma3", TINY_VISION),
        ("gemma4 small", "gemma4", None),
        ("gemma4 unified", "gemma4_unified", None),
        ("ministral3", "mistral3", TINY_VISION | {"model_type": "pixtral"}),
        ("mistral", "mistral3", TINY_VISION | {"model_type": "pixtral"}),
        ("lfm2", "lfm2_vl", TINY_VISION | {"model_type": "siglip2_vision_model"}),
    ],
)
def test_the_text_model_inside_a_multimodal_checkpoint(case, model_type, vision, tmp_path):
    assert_matches(model_of(case), tiny.save(wrapped(case, model_type, vision), tmp_path))


def edited(folder, tmp_path, **changes):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text()) | changes
    (tmp_path / "config.json").write_text(
        json.dumps({key: value for key, value in config.items() if value != "absent"})
    )
    return tmp_path


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("gemma4 moe", {"per_layer_config": "absent", "global_head_dim": 32, "num_global_key_value_heads": 1}),
        (
            "gemma3",
            {"rope_parameters": "absent", "layer_types": "absent", "rope_local_base_freq": 200.0}
            | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        ),
        ("qwen3.5", {"layer_types": "absent", "full_attention_interval": 4, "attn_output_gate": True}),
        ("lfm2", {"layer_types": "absent", "full_attn_idxs": [1], "intermediate_size": 1, "block_ff_dim": 144}),
        ("qwen3 moe", {"num_local_experts": "absent", "num_experts": 8}),
    ],
)
def test_configs_as_they_are_published(case, changes, folder_of, tmp_path):
    assert_matches(model_of(case), edited(folder_of(case), tmp_path, **changes))


def test_mxfp4_experts_keep_their_values(folder_of, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    folder = edited(folder_of("gpt-oss"), tmp_path, quantization_config={"quant_method": "mxfp4"})
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    model, generator = tiny.perturbed(model_of("gpt-oss"), 0), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8, generator=generator)
        scales = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8, generator=generator)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        model.get_parameter(name).copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
    save_file(tensors, folder / "model.safetensors")
    assert_matches(model, folder, TorchBackend())
    with LLM(folder, quantization="int8") as llm:
        actual, expected = tiny.all_logits(tiny.engine_of(llm).verifier.runner, TOKENS), logits_of(model, TOKENS)
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).median() < 0.1


# Keys that matter only to training, to generation's defaults or to the files.
NOT_ARITHMETIC = {
    *(field.name for field in dataclasses.fields(transformers.PreTrainedConfig)),
    *("initializer_range", "use_cache", "attention_dropout", "pretraining_tp", "output_router_logits"),
    *("router_aux_loss_coef", "pad_token_id", "bos_token_id", "eos_token_id"),
}


def test_every_key_that_transformers_declares_is_read():
    unread = {}
    for case in CASES:
        own = model_of(case).config
        family = find_family(own.model_type, lambda one: one.model_types)
        config = Config(own.to_dict(), family.defaults)
        family.describe(config)
        missed = (
            {field.name for field in dataclasses.fields(own)} - config._read - NOT_ARITHMETIC - set(family.harmless)
        )
        # A key may matter in only some of a family's shapes.
        unread[own.model_type] = missed & unread.get(own.model_type, missed)
    assert not any(unread.values()), unread


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping = 50.0 is not supported"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention = True"),
        ("gemma4 moe", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention = 'all'"),
        ("gemma4 moe", {"per_layer_config": {"1": {"sliding_window": 4}}}, "sliding_window in per_layer_config"),
        ("qwen3.5", {"layer_types": ["mamba"] * 4}, "'mamba' in layer_types is not supported"),
        ("qwen3.5", {"layer_types": ["full_attention"]}, "an entry for each of its 4 layers"),
        ("qwen3.5", {"linear_num_value_heads": 3}, "3 value heads on 2 key heads"),
        ("qwen3 moe", {"num_experts_per_tok": 9}, "chooses 9 of 8 experts"),
        ("granite", {"hidden_act": "relu2"}, "activation 'relu2' is not supported"),
        ("granite", {"partial_rotary_factor": 0.5}, "partial_rotary_factor of 0.5"),
        ("granite", {"num_local_experts": 8}, "mixtures of experts are not supported in the architecture 'granite'"),
        ("granite", {"logits_scaling": "two"}, "a number for logits_scaling"),
        ("ministral3", {"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        (
            "mistral",
            {"model_type": "mistral3", "text_config": {"model_type": "mistral4"}},
            "'mistral4' is not supported",
        ),
    ],
)
def test_what_cannot_run_is_refused_from_the_config_alone(case, changes, message, folder_of, tmp_path):
    folder = edited(folder_of(case), tmp_path, **changes)
    (folder / "model.safetensors").unlink()
    with pytest.raises(SaguaroError, match=message):
        LLM(folder)


@pytest.mark.parametrize(
    "changes",
    [
        {"clip_qkv": 8.0},
        {"final_logit_softcapping": 30.0},
        {"scale_emb": 12},
        {"use_qk_norm": True, "auto_map": {"AutoModelForCausalLM": "own.Model"}},
    ],
)
def test_a_setting_that_would_be_left_out_is_refused(changes):
    with pytest.raises(SaguaroError, match=f"not supported in this architecture: {next(iter(changes))} = "):
        read_config(model_of("granite").config.to_dict() | changes)


@pytest.mark.parametrize(
    "changes", [{"use_qk_norm": True}, {"max_window_layers": 28}, {"auto_map": {"AutoModel": "a"}}]
)
def test_a_leftover_that_transformers_ignores_too(changes, caplog):
    config = model_of("granite").config.to_dict()
    assert read_config(config | changes) == read_config(config)
    assert not caplog.messages


def test_a_rope_factor_with_no_type_is_named(caplog):
    config = model_of("granite").config.to_dict() | {"rope_theta": 10000.0}
    with caplog.at_level(logging.WARNING):
        assert read_config(config | {"rope_scaling": {"factor": 4.0}}) == read_config(config)
    assert "a factor but no type, so it is not scaled" in caplog.text


def test_families_and_the_decoder_import_no_torch():
    code = (
        "from saguaro.models.registry import all_families; import sys; all_families(); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
