"""Gemma 4: Gemma 3 with wider heads in its full layers, shared KV, per-layer embeddings and experts."""

from dataclasses import replace

import numpy as np

from saguaro.errors import ModelError
from saguaro.json_types import JsonMapping
from saguaro.models import usual
from saguaro.models.architecture import Architecture
from saguaro.models.blocks.attention import Attention
from saguaro.models.blocks.feed_forward import Mlp, MlpBesideExperts
from saguaro.models.blocks.layer import Layer
from saguaro.models.blocks.token_inputs import TokenInputs
from saguaro.models.config import Config
from saguaro.models.families import gemma3
from saguaro.models.family import Family, GgufFile, Sibling
from saguaro.models.naming import Stored, expert_names
from saguaro.models.rope import make_rope, rope_settings
from saguaro.models.usual import FULL, SLIDING
from saguaro.ops.rules import Routing


def layer_sizes(config: Config, layer: int, kind: str) -> Config:
    """The head size and KV heads of one layer, which configs give in one of two ways."""
    wide = {"head_dim": config.get("global_head_dim"), "num_key_value_heads": config.get("num_global_key_value_heads")}
    if not config.flag("attention_k_eq_v"):
        del wide["num_key_value_heads"]
    listed = config.get("per_layer_config")
    if listed is None:
        return Config(wide if kind == FULL else {})
    own = {int(index): sizes for index, sizes in listed.items()}.get(layer, {})
    if unknown := set(own) - {"head_dim", "num_key_value_heads", "intermediate_size"}:
        raise ModelError(f"{', '.join(sorted(unknown))} in per_layer_config is not supported")
    return Config(own)


def attention(config: Config, sizes: Config, kind: str, borrows_from: int | None) -> Attention:
    dim = sizes.count("head_dim", usual.head_dim(config))
    is_full = kind == FULL
    rope = rope_settings(config) if is_full else gemma3.windowed_rope_settings(config)
    return usual.attention(
        config,
        make_rope(rope, dim),
        window=0 if is_full else usual.window(config),
        head_dim=dim,
        kv_heads=sizes.count("num_key_value_heads", config.count("num_key_value_heads")),
        scale=1.0,
        has_head_norms=True,
        has_value_norm=True,
        values_are_keys=config.flag("attention_k_eq_v") and is_full,
        borrows_from=borrows_from,
    )


def feed_forward(config: Config, units: int) -> Mlp | MlpBesideExperts:
    activation = usual.activation(config, "hidden_activation")
    if not config.flag("enable_moe_block"):
        return Mlp(units, activation)
    expert = Mlp(config.size("moe_intermediate_size", config.get("expert_intermediate_size")), activation)
    experts = replace(usual.experts(config, expert, Routing(config.count("top_k_experts"))), has_expert_scales=True)
    return MlpBesideExperts(Mlp(units, activation), experts)


def layer_kinds(config: Config) -> list[str]:
    """The last layer has full attention, whatever the config lists."""
    pattern = [SLIDING if one else FULL for one in usual.all_but_every(6, config)]
    return [*config.per_layer("layer_types", pattern, (FULL, SLIDING))[:-1], FULL]


def describe(config: Config) -> Architecture:
    config.refuse("use_bidirectional_attention", (None, False, "vision"))
    kinds = layer_kinds(config)
    # The last layers have no keys or values. Each reads those of the last layer of its kind that has.
    caching_layers = len(kinds) - config.size("num_kv_shared_layers", 0, minimum=0, maximum=len(kinds) - 1)
    last_caching = {kind: index for index, kind in enumerate(kinds[:caching_layers])}
    is_doubled = config.flag("use_double_wide_mlp")
    layers = []
    for index, kind in enumerate(kinds):
        sizes = layer_sizes(config, index, kind)
        borrows = index >= caching_layers
        mixer = attention(config, sizes, kind, last_caching[kind] if borrows else None)
        usual_units = config.size("intermediate_size")
        if borrows and is_doubled:
            usual_units *= 2
        units = sizes.size("intermediate_size", usual_units)
        layers.append(Layer(mixer, feed_forward(config, units), has_post_norms=True, has_output_scale=True))
    input_size = config.size("hidden_size_per_layer_input", 0, minimum=0)
    input_vocab = config.get("vocab_size_per_layer_input")
    activation = usual.activation(config, "hidden_activation")
    return usual.model(
        config,
        layers,
        biased=usual.biases(config, "attention_bias"),
        scales_by_width=True,
        token_inputs=TokenInputs(input_size, int(input_vocab), activation) if input_size else None,
        logit_cap=config.number("final_logit_softcapping", 0),
    )


def from_gguf(file: GgufFile, common: JsonMapping) -> JsonMapping:
    metadata = file.metadata
    slides = metadata.get("attention.sliding_window_pattern")
    windowed_dim = metadata.count("attention.key_length_swa")
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        metadata.refuse(key, (None, windowed_dim))
    # Each of these is one number, or a list with one for each layer.
    kv_heads = np.broadcast_to(common["num_key_value_heads"], len(slides)).tolist()
    units = np.broadcast_to(common["intermediate_size"], len(slides)).tolist()
    dims = [windowed_dim if one else common["head_dim"] for one in slides]
    return {
        "layer_types": [SLIDING if one else FULL for one in slides],
        "num_key_value_heads": kv_heads[0],
        "intermediate_size": units[0],
        "per_layer_config": {
            index: {"head_dim": dims[index], "num_key_value_heads": kv_heads[index], "intermediate_size": units[index]}
            for index in range(len(slides))
        },
        "rope_local_base_freq": metadata.get("rope.freq_base_swa"),
        "num_kv_shared_layers": metadata.get("attention.shared_kv_layers"),
        "attention_k_eq_v": f"blk.{slides.index(False)}.attn_v.weight" not in file.shapes,
        "hidden_size_per_layer_input": metadata.get("embedding_length_per_layer_input"),
        "vocab_size_per_layer_input": file.shapes.get("per_layer_token_embd.weight", [0])[0],
        "enable_moe_block": bool(common["num_local_experts"]),
        "top_k_experts": common["num_experts_per_tok"],
    }


_DEFAULTS = gemma3.DEFAULTS | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "global_head_dim": 512,
    "rope_parameters": {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
}

GEMMA4 = Family(
    model_types=("gemma4", "gemma4_text"),
    describe=describe,
    defaults=_DEFAULTS
    | {"sliding_window": 512, "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144},
    names={
        **gemma3.NAMES,
        "layer_output_scale": Stored("layer_scalar"),
        "per_layer_token_embd": "embed_tokens_per_layer",
        "per_layer_model_proj": "per_layer_model_projection",
        "per_layer_proj_norm": "per_layer_projection_norm",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        **expert_names("experts"),
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": Stored("router.scale"),
        "ffn_down_exps.scale": Stored("router.per_expert_scale"),
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
    },
    gguf_architectures=("gemma4",),
    gguf_names={role: Stored(role) for role in ("ffn_gate_inp.scale", "ffn_down_exps.scale")},
    gguf_config=from_gguf,
    end_tokens=("<turn|>", "<|tool_response>", "<eos>"),
    siblings={262144: Sibling("google/gemma-4-E2B-it", 2.3e9)},
)
GEMMA4_UNIFIED = replace(
    GEMMA4,
    model_types=("gemma4_unified", "gemma4_unified_text"),
    defaults=_DEFAULTS | {"sliding_window": 1024, "max_position_embeddings": 262144},
    gguf_architectures=(),
)
