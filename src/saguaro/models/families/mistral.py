"""Mistral, whose layers may all have a window, and Mistral 3, whose scores grow with the position."""

from saguaro.json_types import JsonMapping
from saguaro.models import usual
from saguaro.models.architecture import Architecture
from saguaro.models.blocks.layer import Layer
from saguaro.models.config import Config
from saguaro.models.family import Family, GgufFile, Sibling
from saguaro.models.naming import GGUF_LIKE_LLAMA
from saguaro.models.rope import rope_settings


def describe(config: Config) -> Architecture:
    rope = Config(rope_settings(config))
    growth = rope.number("llama_4_scaling_beta", 0)
    period = rope.size("original_max_position_embeddings")
    mixer = usual.attention(config, window=usual.window(config), growth=growth, growth_period=period)
    layer = Layer(mixer, usual.mlp(config))
    return usual.model(config, [layer for _ in config.layers])


def from_gguf(file: GgufFile, common: JsonMapping) -> JsonMapping:
    growth = {"llama_4_scaling_beta": file.metadata.get("attention.temperature_scale")}
    return {"rope_parameters": common["rope_parameters"] | growth}


# A multimodal "mistral3" checkpoint names one of the two as its text model, and ties the head unless it says not to.
MISTRAL = Family(
    model_types=("mistral", "mistral3"),
    describe=describe,
    defaults={
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
        "wrapper_ties": True,
    },
)
MINISTRAL3 = Family(
    model_types=("ministral3",),
    describe=describe,
    defaults={
        "max_position_embeddings": 262144,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "wrapper_ties": True,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 16.0,
            "original_max_position_embeddings": 16384,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.1,
        },
    },
    gguf_architectures=("mistral3",),
    gguf_names=GGUF_LIKE_LLAMA,
    gguf_config=from_gguf,
    siblings={131072: Sibling("mistralai/Ministral-3-3B-Instruct-2512-BF16", 3.4e9)},
)
