"""LFM2 and 2.5: gated short convolutions in most layers, dense or with experts."""

from dataclasses import replace

from saguaro.json_types import JsonMapping
from saguaro.models import usual
from saguaro.models.architecture import Architecture
from saguaro.models.blocks.feed_forward import Experts, Mlp
from saguaro.models.blocks.layer import Layer, Mixer
from saguaro.models.blocks.recurrent import ShortConvolution
from saguaro.models.config import Config
from saguaro.models.family import Family, GgufFile, Sibling
from saguaro.models.naming import Stored, expert_names
from saguaro.models.usual import FULL
from saguaro.ops.rules import Routing

_CONVOLUTION = "conv"
_CONVOLUTION_ROLES = frozenset({"shortconv.in_proj", "shortconv.conv", "shortconv.out_proj"})


def describe(config: Config, feed_forwards: list[Mlp | Experts]) -> Architecture:
    convolution = ShortConvolution(config.size("hidden_size"), config.size("conv_L_cache", 3, maximum=usual.MAX_TAPS))
    mixers: dict[str, Mixer] = {FULL: usual.attention(config, has_head_norms=True), _CONVOLUTION: convolution}
    attending = config.get("full_attn_idxs", config.layers)
    listed_kinds = [FULL if index in attending else _CONVOLUTION for index in config.layers]
    kinds = config.per_layer("layer_types", listed_kinds, list(mixers))
    return usual.model(
        config,
        [Layer(mixers[kind], feed_forward) for kind, feed_forward in zip(kinds, feed_forwards, strict=True)],
        eps=config.number("norm_eps", 1e-5),
        tied=bool(config.get("tie_embedding", config.flag("tie_word_embeddings"))),
        biased=_CONVOLUTION_ROLES if config.flag("conv_bias") else frozenset(),
    )


def describe_dense(config: Config) -> Architecture:
    units = config.size("block_ff_dim", config.get("intermediate_size"))
    multiplier = config.get("block_ffn_dim_multiplier")
    multiple = config.size("block_multiple_of", 256)
    if config.flag("block_auto_adjust_ff_dim"):
        units = int(2 * units / 3)
        if multiplier is not None:
            units = int(multiplier * units)
            units += -units % multiple  # up to the next multiple
    return describe(config, [Mlp(units) for _ in config.layers])


def describe_experts(config: Config) -> Architecture:
    routing = Routing(
        config.count("num_experts_per_tok"),
        is_sigmoid=True,
        renormalizes=config.flag("norm_topk_prob"),
        scale=config.number("routed_scaling_factor", 1),
    )
    expert = Mlp(config.size("moe_intermediate_size"))
    experts = replace(usual.experts(config, expert, routing), has_selection_bias=config.flag("use_expert_bias"))
    dense_layers = config.count("num_dense_layers", minimum=0)
    blocks = [Mlp(config.size("intermediate_size")) if index < dense_layers else experts for index in config.layers]
    return describe(config, blocks)


def from_gguf(file: GgufFile, common: JsonMapping) -> JsonMapping:
    sigmoid = 2
    file.metadata.refuse("expert_gating_func", (None, sigmoid))
    file.metadata.refuse("attention.sliding_window", (None, 0))
    kv_heads = common["num_key_value_heads"]  # for each layer; a convolution has none
    return {
        "layer_types": [FULL if count else _CONVOLUTION for count in kv_heads],
        "num_key_value_heads": max(kv_heads),
        "conv_L_cache": file.metadata.get("shortconv.l_cache"),
        "norm_eps": common["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
        "num_dense_layers": file.metadata.get("leading_dense_block_count", 0),
        "routed_scaling_factor": file.metadata.get("expert_weights_scale"),
        "use_expert_bias": any("exp_probs_b" in name for name in file.shapes),
    }


_DEFAULTS = {
    "max_position_embeddings": 128000,
    "num_key_value_heads": 8,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}

LFM2 = Family(
    model_types=("lfm2", "lfm2_vl"),
    describe=describe_dense,
    defaults=_DEFAULTS | {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0},
    harmless=("block_norm_eps", "block_mlp_init_scale", "block_out_init_scale", "block_ffn_dim_multiplier"),
    names={
        "output_norm": "embedding_norm",
        "attn_norm": "operator_norm",
        "attn_q_norm": "self_attn.q_layernorm",
        "attn_k_norm": "self_attn.k_layernorm",
        "attn_output": "self_attn.out_proj",
        **{role: role.removeprefix("short") for role in _CONVOLUTION_ROLES},
        "ffn_norm": "ffn_norm",
        "ffn_gate": "feed_forward.w1",
        "ffn_up": "feed_forward.w3",
        "ffn_down": "feed_forward.w2",
        "ffn_gate_inp": "feed_forward.gate",
        "exp_probs_b": Stored("feed_forward.expert_bias"),
        **expert_names("feed_forward.experts", "w1", "w3", "w2"),
    },
    gguf_architectures=("lfm2",),
    gguf_names={"output_norm": "token_embd_norm", "exp_probs_b": Stored("exp_probs_b.bias")},
    gguf_config=from_gguf,
    siblings={65536: Sibling("LiquidAI/LFM2-350M", 0.35e9)},
)
LFM2_MOE = replace(
    LFM2,
    model_types=("lfm2_moe",),
    describe=describe_experts,
    defaults=_DEFAULTS
    | {
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "num_dense_layers": 2,
        "norm_topk_prob": True,
        "use_expert_bias": True,
    },
    gguf_architectures=("lfm2moe",),
)
