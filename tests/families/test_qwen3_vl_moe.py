"""Qwen3-VL with experts, which transformers has only as a multimodal model."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.families.cases import WIDE_EXPERTS, model_of
from tests.families.test_logits import assert_matches
from tests.gguf_writer import write


@pytest.mark.parametrize("is_published", [True, False])
def test_its_experts_either_way_round(is_published, tmp_path):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    text = tiny.random_model("qwen3_moe", **WIDE_EXPERTS | {"moe_intermediate_size": 24})
    settings = text.config.to_dict() | {"model_type": "qwen3_vl_moe_text", "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 8, "out_hidden_size": 64}
    config = transformers.AutoConfig.for_model("qwen3_vl_moe", text_config=settings, vision_config=vision)
    config.tie_word_embeddings = False
    model = transformers.AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    model.model.language_model.load_state_dict(text.model.state_dict())
    tiny.save(model, tmp_path)
    experts = {name: tensor for name, tensor in model.state_dict().items() if ".experts." in name}
    stored = {name: tensor.transpose(1, 2) if is_published else tensor for name, tensor in experts.items()}
    tensors = load_file(tmp_path / "model.safetensors") | stored
    copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    save_file(copies, tmp_path / "model.safetensors")
    assert_matches(model, tmp_path)


def test_its_gguf_file(tmp_path):
    metadata = {"qwen3moe.rope.dimension_sections": [4, 2, 2, 0], "qwen3moe.n_deepstack_layers": 3}
    model = model_of("qwen3 moe")
    assert_matches(model, write(model, tmp_path / "m", metadata=metadata, architecture="qwen3vlmoe"))
