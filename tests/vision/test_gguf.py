"""A GGUF model sees through llama.cpp's projector, or through Ollama's single file."""

import re

import gguf
import pytest
import torch

from saguaro import LLM, SaguaroError
from tests import gguf_writer, tiny
from tests.vision.models import SIGLIP, seeing
from tests.vision.test_families import TWO, check

GEMMA3 = {
    "embedding_length": SIGLIP["hidden_size"],
    "feed_forward_length": SIGLIP["intermediate_size"],
    "block_count": 2,
    "attention.head_count": 2,
    "image_size": 48,
    "patch_size": 2,
}
QWEN = {"embedding_length": 16, "block_count": 3, "attention.head_count": 2, "patch_size": 4, "shortest_edge": 256}
MISTRAL = GEMMA3 | {"image_size": 32, "patch_size": 4} | {"block_count": 3}
# As Ollama's converter renames the tensors of transformers.
OLLAMAS_NAMES = (
    (r"^(vision_tower|visual)(\.embeddings)?", "v"),
    (r"^multi_modal_projector", "mm"),
    (r"\.(encoder\.layers|transformer\.layers|blocks)", ".blk"),
    (r"\.(self_attn|attention)\.(out|o)_proj", ".attn_output"),
    (r"\.(?:self_attn|attention)\.([qkv])_proj", r".attn_\1"),
    (r"\.attn\.proj", ".attn_out"),
    (r"\.attn\.", ".attn_"),
    (r"\.feed_forward\.(\w+)_proj", r".ffn_\1"),
    (r"attention_norm", "attn_norm"),
    (r"ln_pre", "encoder_norm"),
    (r"patch_embed\.proj", "patch_embed"),
    (r"projection_weight", "projection.weight"),
)


def tower_of(case):
    tensors = {}
    for name, tensor in seeing(case).model.model.state_dict().items():
        if not name.startswith("language_model"):
            for pattern, replacement in OLLAMAS_NAMES:
                name = re.sub(pattern, replacement, name)
            if "qkv" in name:
                tensors |= {name.replace("qkv", part): own for part, own in zip("qkv", tensor.chunk(3), strict=True)}
            else:
                tensors[name] = tensor.flatten(0, 1) if tensor.dim() == 5 else tensor + ("soft_emb_norm" in name)
    return tensors


def write(case, path, tower, metadata):
    """The text model, with its tokenizer and any tensors of a tower."""
    own = seeing(case)
    text = tiny.random_model(own.model.config.text_config.model_type, **own.text_changes)
    text.model.load_state_dict(own.model.model.language_model.state_dict())
    text.lm_head.weight = torch.nn.Parameter(own.model.lm_head.weight, False)
    settings = gguf_writer.tokenizer_settings()
    settings["tokenizer.ggml.tokens"] = [*settings["tokenizer.ggml.tokens"], *own.marks]
    settings["tokenizer.ggml.token_type"] = [*settings["tokenizer.ggml.token_type"], *[gguf.TokenType.CONTROL] * 3]
    settings["tokenizer.chat_template"] = own.tokenizer.chat_template
    gguf_writer.write(text, path, metadata=settings | metadata, edit=lambda tensors: tensors | tower)
    return path


@pytest.mark.parametrize(
    ("case", "architecture", "settings"),
    [("gemma3", "gemma3", GEMMA3), ("qwen3.5", "qwen35", QWEN), ("mistral3", "mistral3", MISTRAL)],
)
def test_ollamas_single_file(case, architecture, settings, tmp_path):
    metadata = {f"{architecture}.vision.{key}": value for key, value in settings.items()}
    if case == "qwen3.5":
        metadata["qwen35.rope.dimension_sections"] = [2, 1, 1, 0]
    check(case, write(case, tmp_path / "blob", tower_of(case), metadata))


def test_a_projector_beside_the_model_or_by_name(tmp_path):
    model = write("gemma3", tmp_path / "own-F32.gguf", {}, {})
    with LLM(model, mode="ar") as llm, pytest.raises(SaguaroError, match="cannot see images"):
        llm.chat(TWO)
    writer = gguf.GGUFWriter(tmp_path / "mmproj-F32.gguf", "clip")
    writer.add_string("clip.projector_type", "gemma3")
    for key, value in GEMMA3.items():
        writer.add_uint32(f"clip.vision.{key}", value)
    for name, tensor in tower_of("gemma3").items():
        # As in early files, the MLP's two names are the wrong way round.
        writer.add_tensor(name.replace("mlp.fc1", "ffn_down").replace("mlp.fc2", "ffn_up"), tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    check("gemma3", model)
    check("gemma3", model, mmproj=(tmp_path / "mmproj-F32.gguf").rename(tmp_path / "tower"))
