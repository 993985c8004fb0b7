"""Every family's GGUF form. against_llama_cpp.py checks the same on files from llama.cpp's own converter."""

import gguf
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Kind

from saguaro import LLM, SaguaroError
from saguaro.checkpoints.sources import open_model
from saguaro.ops.reference import TorchBackend
from tests import tiny
from tests.families.cases import USUAL, logits_of, model_of
from tests.families.test_logits import TOKENS, assert_matches
from tests.gguf_writer import write


@pytest.mark.parametrize("case", USUAL)
def test_the_logits_of_the_safetensors(case, tmp_path, caplog):
    assert_matches(model_of(case), write(model_of(case), tmp_path / "m.gguf"))
    assert not [record for record in caplog.records if record.name.startswith("saguaro")]


@pytest.mark.parametrize("case", ["qwen3.5", "qwen3.5 moe", "lfm2"])
def test_a_quantised_file_as_transformers_reads_it(case, tmp_path):
    path = write(model_of(case), tmp_path / "m.gguf", lambda name: Kind.Q4_0 if "ffn_down" in name else Kind.Q8_0)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name, dtype=torch.float32)
    ours = tiny.all_logits(tiny.runner_for(path, TorchBackend(), dtype="float32"), TOKENS)
    torch.testing.assert_close(ours, logits_of(theirs.requires_grad_(False), TOKENS), atol=3e-4, rtol=0)


def fused(tensors, parts, name, dim):
    for first in [key for key in tensors if f".{parts[0]}." in key]:
        keys = [first.replace(parts[0], part) for part in parts]
        tensors[first.replace(parts[0], name)] = torch.cat([tensors.pop(key) for key in keys], dim)
    return tensors


@pytest.mark.parametrize("case", ["granite, biased", "qwen3.5 moe", "gpt-oss"])
def test_fused_tensors(case, tmp_path):
    def edit(tensors):
        tensors = fused(tensors, ("attn_q", "attn_k", "attn_v"), "attn_qkv", 0)
        if "blk.0.attn_gate.weight" in tensors:
            tensors = fused(tensors, ("ssm_beta", "ssm_alpha"), "ssm_beta_alpha", 0)
        return fused(tensors, ("ffn_gate_exps", "ffn_up_exps"), "ffn_gate_up_exps", 1)

    path = write(model_of(case), tmp_path / "m.gguf", edit=edit)
    assert not any(tensor.name.endswith("attn_q.weight") for tensor in gguf.GGUFReader(path).tensors)
    assert_matches(model_of(case), path)


def test_the_block_of_a_multi_token_head_is_left_out(tmp_path):
    metadata = {"qwen35.block_count": 5, "qwen35.nextn_predict_layers": 1}
    head = {"blk.4.nextn.enorm.weight": torch.ones(64)}
    assert_matches(model_of("qwen3.5"), write(model_of("qwen3.5"), tmp_path / "m", metadata=metadata, edit=head.__or__))


def test_a_factor_with_no_type_is_linear_as_in_llama_cpp(tmp_path):
    assert_matches(
        model_of("gemma3"), write(model_of("gemma3"), tmp_path / "m", metadata={"gemma3.rope.scaling.type": None})
    )


def test_a_tensor_that_would_be_left_out_is_refused(tmp_path):
    model = model_of("granite moe")
    write(model, tmp_path / "shared", edit={"blk.1.ffn_up_shexp.weight": torch.ones(32, 64)}.__or__)
    with pytest.raises(SaguaroError, match=r"holds the tensor blk\.1\.ffn_up_shexp\.weight, which is not supported"):
        LLM(tmp_path / "shared")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("granite.attention.clamp_kqv", 8.0),
        ("granite.a_key_of_next_year", 1),
        ("granite.attention.sliding_window", 9),
        ("granite.final_logit_softcapping", 30.0),
        ("granite.rope.scaling.attn_factor", 1.5),
        ("granite.rope.scaling.mscale", 2.0),
        ("prism.hadamard.version", 1),
        ("tokenizer.ggml.normalizer.lowercase", True),
    ],
)
def test_a_key_that_is_not_understood_is_refused(key, value, tmp_path):
    path = write(model_of("granite"), tmp_path / "m", metadata={key: value})
    with pytest.raises(SaguaroError, match=f"{key.removeprefix('granite.')} = {value}"):
        open_model(str(path))


def test_keys_that_converters_write_and_that_change_nothing(tmp_path, caplog):
    own = {"vocab_size": tiny.VOCAB, "pooling_type": 3, "expert_group_count": 1, "rope.scaling.yarn_ext_factor": 1.0}
    own |= {"attention.layer_norm_epsilon": 1e-5, "tensor_data_layout": "Meta AI original pth"}
    metadata = {f"granite.{key}": value for key, value in own.items()} | {"quantize.imatrix.file": "a", "any.url": "b"}
    assert_matches(model_of("granite"), write(model_of("granite"), tmp_path / "m", metadata=metadata))
    assert not caplog.messages


@pytest.mark.parametrize("kind", ["dflash", "eagle3", "gemma4-assistant"])
def test_a_head_in_gguf_is_refused_by_name(kind, tmp_path):
    with pytest.raises(SaguaroError, match=f"a head of the kind '{kind}'.*use its safetensors"):
        open_model(str(write(model_of("granite"), tmp_path / "m", architecture=kind)))
