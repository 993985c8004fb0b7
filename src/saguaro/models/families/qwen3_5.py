"""Qwen3.5 and 3.6: three delta-net layers to each layer of gated attention, dense or with experts."""

from dataclasses import replace

import numpy as np

from saguaro.errors import ModelError
from saguaro.json_types import JsonMapping
from saguaro.models import usual
from saguaro.models.architecture import Architecture
from saguaro.models.blocks.feed_forward import Experts, Mlp
from saguaro.models.blocks.layer import Layer, Mixer
from saguaro.models.blocks.recurrent import DeltaNet
from saguaro.models.config import Config
from saguaro.models.family import Family, GgufFile, Sibling
from saguaro.models.naming import SAFETENSORS, Stored, plus_one, stacked_or_apart
from saguaro.models.rope import make_rope, rope_settings
from saguaro.models.usual import FULL

_LINEAR = "linear_attention"


def delta_net(config: Config) -> DeltaNet:
    key_heads = config.count("linear_num_key_heads")
    value_heads = config.count("linear_num_value_heads")
    if value_heads % key_heads:
        raise ModelError(f"the config has {value_heads} value heads on {key_heads} key heads, which cannot be")
    return DeltaNet(
        key_heads,
        value_heads,
        key_dim=config.count("linear_key_head_dim"),
        value_dim=config.count("linear_value_head_dim"),
        taps=config.size("linear_conv_kernel_dim", maximum=usual.MAX_TAPS),
        is_tiled=config.flag("gguf_tiles_heads"),  # llama.cpp's converter reorders the value heads
    )


def describe(config: Config, feed_forward: Mlp | Experts) -> Architecture:
    config.refuse("hidden_act", (None, "silu", "swish"))  # the convolution uses it too
    config.refuse("attn_output_gate", (None, True))
    # For text, the three-axis rope is the plain one.
    rope = make_rope(rope_settings(config), usual.head_dim(config), may_be_partial=True)
    mixers: dict[str, Mixer] = {
        FULL: usual.attention(config, rope, has_head_norms=True, has_gate=True),
        _LINEAR: delta_net(config),
    }
    is_linear = usual.all_but_every(config.count("full_attention_interval", 4), config)
    kinds = config.per_layer("layer_types", [_LINEAR if one else FULL for one in is_linear], list(mixers))
    layers = [Layer(mixers[kind], feed_forward) for kind in kinds]
    return usual.model(config, layers, biased=usual.biases(config, "attention_bias"))


def describe_experts(config: Config) -> Architecture:
    shared = usual.mlp(config, "shared_expert_intermediate_size")
    return describe(config, replace(usual.experts(config, usual.mlp(config, "moe_intermediate_size")), shared=shared))


def from_gguf(file: GgufFile, common: JsonMapping) -> JsonMapping:
    metadata = file.metadata
    value_heads = metadata.count("ssm.time_step_rank")
    is_linear = metadata.get("attention.recurrent_layers")
    return {
        "linear_conv_kernel_dim": metadata.get("ssm.conv_kernel"),
        "linear_num_key_heads": metadata.get("ssm.group_count"),
        "linear_key_head_dim": metadata.get("ssm.state_size"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": metadata.size("ssm.inner_size") // value_heads,
        "gguf_tiles_heads": True,
        "full_attention_interval": metadata.get("full_attention_interval"),
        "layer_types": is_linear and [_LINEAR if one else FULL for one in is_linear],
        "shared_expert_intermediate_size": metadata.get("expert_shared_feed_forward_length"),
    }


_DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}

QWEN3_5 = Family(
    model_types=("qwen3_5", "qwen3_5_text"),
    describe=lambda config: describe(config, usual.mlp(config)),
    defaults=_DEFAULTS,
    names={
        **plus_one(SAFETENSORS, "attn_norm", "attn_q_norm", "attn_k_norm", "ffn_norm", "output_norm"),
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_a": Stored("linear_attn.A_log", convert=lambda logarithm: -np.exp(logarithm)),
        "ssm_dt": Stored("linear_attn.dt_bias"),
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
        "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
        "ffn_up_shexp": "mlp.shared_expert.up_proj",
        "ffn_down_shexp": "mlp.shared_expert.down_proj",
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    },
    gguf_architectures=("qwen35",),
    gguf_names={
        "ffn_norm": "post_attention_norm",
        "ssm_a": Stored("ssm_a"),
        "ssm_dt": Stored("ssm_dt.bias"),
        **stacked_or_apart("attn_qkv_gate", ("attn_qkv", "attn_gate")),
        **stacked_or_apart("ssm_beta_alpha", ("ssm_beta", "ssm_alpha")),
    },
    gguf_config=from_gguf,
    has_mtp=True,
    siblings={248320: Sibling("Qwen/Qwen3.5-0.8B", 0.75e9)},
)
QWEN3_5_MOE = replace(
    QWEN3_5,
    model_types=("qwen3_5_moe", "qwen3_5_moe_text"),
    describe=describe_experts,
    defaults=_DEFAULTS | {"num_key_value_heads": 2, "num_experts": 256, "num_experts_per_tok": 8},
    gguf_architectures=("qwen35moe",),
)
