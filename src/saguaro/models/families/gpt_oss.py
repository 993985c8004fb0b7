"""gpt-oss: windows in every other layer, a sink for each head, and experts with biases and a clamped gate."""

from saguaro.models import usual
from saguaro.models.architecture import Architecture
from saguaro.models.blocks.feed_forward import Mlp
from saguaro.models.blocks.layer import Layer
from saguaro.models.config import Config
from saguaro.models.family import Family
from saguaro.models.naming import EXPERT_GATE_UP, Stored
from saguaro.ops.rules import Activation

_BIASED = frozenset({"ffn_gate_inp", *EXPERT_GATE_UP, "ffn_down_exps"})
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def describe(config: Config) -> Architecture:
    activation = Activation("silu", config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7), shift=1)
    experts = usual.experts(config, Mlp(config.size("intermediate_size"), activation))
    windows = usual.windows(config, usual.all_but_every(2, config))
    layers = [Layer(usual.attention(config, window=window, has_sinks=True), experts) for window in windows]
    return usual.model(config, layers, biased=_BIASED | usual.biases(config, "attention_bias"))


def _experts(name: str, stack: tuple[str, ...] = ()) -> tuple[Stored, ...]:
    """The experts are published in MXFP4. A copy in floats has them transposed."""
    return (
        Stored(f"mlp.experts.{name}_blocks", stack, alternates=True),
        Stored(f"mlp.experts.{name}", stack, alternates=True, is_transposed=True),
    )


_GATE_UP_BIAS = Stored("mlp.experts.gate_up_proj_bias", EXPERT_GATE_UP, alternates=True)

GPT_OSS = Family(
    model_types=("gpt_oss",),
    describe=describe,
    defaults={
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
        "attention_bias": True,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "rope_parameters": _YARN,
        "num_experts": 128,
        "num_experts_per_tok": 4,
    },
    harmless=("hidden_act", "experts_per_token"),
    names={
        "attn_sinks": Stored("self_attn.sinks"),
        "ffn_gate_inp": "mlp.router",
        **dict.fromkeys(EXPERT_GATE_UP, _experts("gate_up_proj", EXPERT_GATE_UP)),
        **{f"{role}.bias": _GATE_UP_BIAS for role in EXPERT_GATE_UP},
        "ffn_down_exps": _experts("down_proj"),
        "ffn_down_exps.bias": Stored("mlp.experts.down_proj_bias"),
    },
    gguf_architectures=("gpt-oss",),
    gguf_names={"ffn_norm": "post_attention_norm"},
    # This family does not round the ends of YaRN's ramp, but most GGUF files leave that setting out.
    gguf_config=lambda file, common: {"rope_parameters": {"truncate": False} | common["rope_parameters"]},
    end_tokens=("<|return|>", "<|call|>"),
)
