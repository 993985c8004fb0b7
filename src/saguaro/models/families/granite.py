"""Granite: Llama with four multipliers, dense or with experts."""

from dataclasses import replace

from saguaro.json_types import JsonMapping
from saguaro.models import usual
from saguaro.models.architecture import Architecture
from saguaro.models.blocks.feed_forward import Experts, Mlp
from saguaro.models.blocks.layer import Layer
from saguaro.models.config import Config
from saguaro.models.family import Family, GgufFile, Sibling
from saguaro.models.naming import EXPERT_GATE_UP, GGUF_LIKE_LLAMA, Stored

_MULTIPLIERS = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}


def describe(config: Config, feed_forward: Mlp | Experts, biased: frozenset[str]) -> Architecture:
    mixer = usual.attention(config, scale=config.number("attention_multiplier", 1))
    layer = Layer(mixer, feed_forward, residual_scale=config.number("residual_multiplier", 1))
    return usual.model(
        config,
        [layer for _ in config.layers],
        biased=biased,
        embedding_scale=config.number("embedding_multiplier", 1),
        logit_scale=1 / config.number("logits_scaling", 1),
    )


def describe_dense(config: Config) -> Architecture:
    return describe(config, usual.mlp(config), usual.biases(config, "attention_bias", "mlp_bias"))


def describe_experts(config: Config) -> Architecture:
    return describe(config, usual.experts(config, usual.mlp(config)), usual.biases(config, "attention_bias"))


def from_gguf(file: GgufFile, common: JsonMapping) -> JsonMapping:
    file.metadata.refuse("rope.scaling.finetuned", (None, True))  # false turns rope off
    return {ours: file.metadata.get(theirs) for ours, theirs in _MULTIPLIERS.items()}


def _published_or_v5(published: str, stacked: str, stack: tuple[str, ...] = ()) -> tuple[Stored, ...]:
    """The published files and transformers v5 have different names for a tensor of the experts."""
    return Stored(f"block_sparse_moe.{published}", stack), Stored(f"block_sparse_moe.{stacked}", stack)


GRANITE = Family(
    model_types=("granite",),
    describe=describe_dense,
    defaults={"max_position_embeddings": 2048},
    gguf_architectures=("granite",),
    gguf_names=GGUF_LIKE_LLAMA,
    gguf_config=from_gguf,
    end_tokens=("<|end_of_text|>",),
    siblings=dict.fromkeys((49155, 49159), Sibling("ibm-granite/granite-3.1-1b-a400m-instruct", 0.43e9)),
)
GRANITE_MOE = replace(
    GRANITE,
    model_types=("granitemoe",),
    describe=describe_experts,
    defaults={"max_position_embeddings": 2048, "num_experts": 8, "num_experts_per_tok": 2},
    names={
        "ffn_gate_inp": _published_or_v5("router.layer.weight", "router.weight"),
        **dict.fromkeys(
            EXPERT_GATE_UP, _published_or_v5("input_linear.weight", "experts.gate_up_proj", EXPERT_GATE_UP)
        ),
        "ffn_down_exps": _published_or_v5("output_linear.weight", "experts.down_proj"),
    },
    gguf_architectures=("granitemoe",),
)
