"""Tiny random models of every family, each in at least two shapes. Windows are far shorter than the test texts."""

import functools

import torch
import transformers

from tests import tiny

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
# Widths that are whole quantised blocks. The default shape has none that is.
WIDE = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "initializer_range": 0.15}
YARN = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 64.0, "original_max_position_embeddings": 16}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.2, "logits_scaling": 2.0}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
WIDE_EXPERTS = WIDE | {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64}


def delta_net(key_heads, value_heads, key_dim, value_dim, **more):
    sizes = {
        "num_key_heads": key_heads,
        "num_value_heads": value_heads,
        "key_head_dim": key_dim,
        "value_head_dim": value_dim,
    }
    return {f"linear_{key}": value for key, value in sizes.items()} | more


def gemma4(**more):
    layers = {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "sliding_window": 21, "global_head_dim": 32}
    return layers | {"hidden_size_per_layer_input": 0, "initializer_range": 0.1} | more


def lfm2(*kinds, **more):
    return {"layer_types": list(kinds), "num_hidden_layers": len(kinds), "block_multiple_of": 8} | more


MINISTRAL = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
SECTIONS = {"head_dim": 32, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
FOUR = {"num_hidden_layers": 4}
CASES = {
    "smollm3": ("smollm3", WIDE | FOUR),
    "smollm3, windowed": ("smollm3", {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 9}),
    "granite": ("granite", WIDE | GRANITE),
    "granite, biased": ("granite", GRANITE | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "granite moe": ("granitemoe", WIDE | GRANITE | {"num_local_experts": 8, "num_experts_per_tok": 3}),
    "granite moe, small": ("granitemoe", GRANITE | {"num_local_experts": 3, "num_experts_per_tok": 1}),
    "qwen3 moe": ("qwen3_moe", WIDE_EXPERTS | {"norm_topk_prob": True}),
    "qwen3 moe, partly dense": ("qwen3_moe", EXPERTS | {"mlp_only_layers": [0], "attention_bias": True}),
    "qwen2, windowed": ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "qwen3.5": ("qwen3_5_text", WIDE | FOUR | SECTIONS | delta_net(2, 4, 32, 32)),
    "qwen3.5, odd": (
        "qwen3_5_text",
        delta_net(2, 2, 10, 36, head_dim=16, layer_types=[FULL, LINEAR], linear_conv_kernel_dim=3),
    ),
    "qwen3.5 moe": (
        "qwen3_5_moe_text",
        WIDE_EXPERTS | FOUR | SECTIONS | delta_net(2, 6, 32, 32, shared_expert_intermediate_size=32),
    ),
    "qwen3.5 moe, odd": (
        "qwen3_5_moe_text",
        EXPERTS | delta_net(4, 8, 6, 5, head_dim=16, layer_types=[LINEAR, FULL], shared_expert_intermediate_size=28),
    ),
    "gemma3": (
        "gemma3_text",
        WIDE
        | {"num_hidden_layers": 6, "sliding_window": 21, "query_pre_attn_scalar": 16}
        | {"rope_parameters": {FULL: {"rope_type": "linear", "factor": 8.0}, SLIDING: {"rope_theta": 200.0}}},
    ),
    "gemma3, capped": (
        "gemma3_text",
        {
            "layer_types": [FULL, SLIDING],
            "sliding_window": 3,
            "query_pre_attn_scalar": 30,
            "final_logit_softcapping": 4.0,
        },
    ),
    "gemma4 small": (
        "gemma4_text",
        WIDE
        | gemma4(hidden_size_per_layer_input=32, vocab_size_per_layer_input=tiny.VOCAB, final_logit_softcapping=5.0)
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    "gemma4 moe": (
        "gemma4_text",
        WIDE
        | gemma4(attention_k_eq_v=True, num_global_key_value_heads=1)
        | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 64},
    ),
    "gemma4 unified": ("gemma4_unified_text", gemma4(attention_k_eq_v=True, sliding_window=16, attention_bias=True)),
    "mistral": ("mistral", WIDE | {"sliding_window": 20}),
    "mistral, narrow": ("mistral", {"sliding_window": 2, "num_key_value_heads": 1}),
    "gpt-oss": (
        "gpt_oss",
        WIDE | {"num_local_experts": 6, "sliding_window": 18, "rope_parameters": YARN | {"truncate": False}},
    ),
    "gpt-oss, clamped": (
        "gpt_oss",
        {"num_local_experts": 5, "num_experts_per_tok": 2, "sliding_window": 7, "swiglu_limit": 1.0},
    ),
    "lfm2": ("lfm2", WIDE | lfm2("conv", FULL, "conv", intermediate_size=144)),
    "lfm2, biased": ("lfm2", lfm2(FULL, "conv", conv_bias=True, conv_L_cache=5, block_auto_adjust_ff_dim=False)),
    "lfm2 moe": ("lfm2_moe", WIDE_EXPERTS | lfm2("conv", FULL, "conv", num_dense_layers=1)),
    "lfm2 moe, scaled": (
        "lfm2_moe",
        EXPERTS
        | lfm2(
            "conv", FULL, num_dense_layers=0, routed_scaling_factor=1.7, norm_topk_prob=False, use_expert_bias=False
        ),
    ),
    "ministral3": ("ministral3", WIDE | {"rope_parameters": MINISTRAL}),
    "ministral3, windowed": ("ministral3", {"rope_parameters": MINISTRAL | {"mscale": 2.0}, "sliding_window": 33}),
}
# One of each family, as the published models have it. These can be quantised and written as GGUF.
USUAL = [name for name, (_, changes) in CASES.items() if changes.get("hidden_size") == WIDE["hidden_size"]]


@functools.cache
def model_of(case):
    family, changes = CASES[case]
    return tiny.random_model(family, **changes)


def logits_of(model, tokens):
    return model(torch.tensor([list(tokens)]), use_cache=False).logits[0]


def wrapped(case, model_type, vision):
    """The same text model inside a multimodal one."""
    text = model_of(case)
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=text.config.to_dict(),
        vision_config=vision,
        tie_word_embeddings=text.config.tie_word_embeddings,
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    return whole
