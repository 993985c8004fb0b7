"""Folders that describe real models' shapes, for load_format="dummy"."""

import json
from pathlib import Path
from typing import NamedTuple

import tokenizers


class ModelShape(NamedTuple):
    family: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    intermediate: int
    vocab: int
    tied: bool  # whether the head is the embedding
    others: tuple[tuple[str, object], ...] = ()  # further keys of its config

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim


_QWEN3_5 = (
    ("full_attention_interval", 4),
    ("linear_conv_kernel_dim", 4),
    ("linear_key_head_dim", 128),
    ("linear_value_head_dim", 128),
    ("linear_num_key_heads", 16),
    ("linear_num_value_heads", 16),
    ("partial_rotary_factor", 0.25),
)
_QWEN3_5_EXPERTS = (
    *_QWEN3_5,
    ("linear_num_value_heads", 32),
    ("num_experts", 256),
    ("num_experts_per_tok", 8),
    ("moe_intermediate_size", 512),
    ("shared_expert_intermediate_size", 512),
)
SHAPES = {
    "Llama-3.1-70B": ModelShape("llama", 80, 8192, 64, 8, 128, 28672, 128256, False),
    "Llama-3.1-8B": ModelShape("llama", 32, 4096, 32, 8, 128, 14336, 128256, False),
    "Llama-3.2-1B": ModelShape("llama", 16, 2048, 32, 8, 64, 8192, 128256, True),
    "Qwen3-32B": ModelShape("qwen3", 64, 5120, 64, 8, 128, 25600, 151936, False),
    "Qwen3.5-35B-A3B": ModelShape("qwen3_5_moe_text", 40, 2048, 16, 2, 256, 512, 248320, False, _QWEN3_5_EXPERTS),
    "Qwen3.5-0.8B": ModelShape("qwen3_5_text", 24, 1024, 8, 2, 256, 3584, 248320, True, _QWEN3_5),
    "Qwen3-0.6B": ModelShape("qwen3", 28, 1024, 16, 8, 128, 3072, 151936, True),
    "SmolLM2-1.7B": ModelShape("llama", 24, 2048, 32, 32, 64, 8192, 49152, True),
    "SmolLM2-135M": ModelShape("llama", 30, 576, 9, 3, 64, 1536, 49152, True),
    "tiny": ModelShape("llama", 1, 32, 2, 1, 16, 64, 64, True),
}
# vLLM finds a model by this name.
_CLASSES = {
    "llama": "LlamaForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_5_text": "Qwen3_5ForCausalLM",
    "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
}


def describe(name: str, root: Path, dtype: str, max_layers: int | None = None, max_positions: int = 4096) -> str:
    shape = SHAPES[name]
    config = {
        "model_type": shape.family,
        "architectures": [_CLASSES[shape.family]],
        "num_hidden_layers": min(shape.layers, max_layers or shape.layers),
        "hidden_size": shape.hidden,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "intermediate_size": shape.intermediate,
        "vocab_size": shape.vocab,
        "tie_word_embeddings": shape.tied,
        "max_position_embeddings": max_positions,
        "dtype": dtype,
        **dict(shape.others),
    }
    folder = root / name
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    words = tokenizers.models.WordLevel({f"w{index}": index for index in range(64)}, unk_token="w0")
    tokenizers.Tokenizer(words).save(str(folder / "tokenizer.json"))
    return str(folder)
