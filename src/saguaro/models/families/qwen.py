"""Qwen2, which has biases on its queries, keys and values, and Qwen3, which has norms on its heads."""

from dataclasses import replace
from functools import partial

from saguaro.models import usual
from saguaro.models.architecture import Architecture
from saguaro.models.blocks.layer import Layer
from saguaro.models.config import Config
from saguaro.models.family import Family, Sibling
from saguaro.models.naming import EXPERT_GATE_UP, Stored
from saguaro.ops.rules import Routing


def windows(config: Config) -> list[int]:
    first = config.size("max_window_layers", minimum=0)
    sizes = usual.windows(config, [index >= first for index in config.layers])
    return sizes if config.flag("use_sliding_window") else [0] * len(sizes)


def describe_qwen2(config: Config) -> Architecture:
    layers = [Layer(usual.attention(config, window=window), usual.mlp(config)) for window in windows(config)]
    return usual.model(config, layers, biased=frozenset(usual.QKV))


def describe_qwen3(config: Config) -> Architecture:
    mixers = [usual.attention(config, window=window, has_head_norms=True) for window in windows(config)]
    layers = [Layer(mixer, usual.mlp(config)) for mixer in mixers]
    return usual.model(config, layers, biased=usual.biases(config, "attention_bias"))


def describe_qwen3_moe(config: Config, always_renormalizes: bool = False) -> Architecture:
    window = usual.window(config)
    if not config.flag("use_sliding_window"):
        window = 0
    mixer = usual.attention(config, window=window, has_head_norms=True)
    routing = Routing(
        config.count("num_experts_per_tok"), renormalizes=always_renormalizes or config.flag("norm_topk_prob")
    )
    experts = usual.experts(config, usual.mlp(config, "moe_intermediate_size"), routing)
    sparse_step = config.count("decoder_sparse_step", 1)
    dense_layers = config.get("mlp_only_layers", [])
    layers = []
    for index in config.layers:
        is_dense = (index + 1) % sparse_step != 0 or index in dense_layers
        layers.append(Layer(mixer, usual.mlp(config) if is_dense else experts))
    return usual.model(config, layers, biased=usual.biases(config, "attention_bias"))


_DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_SMALL_QWEN3 = {151936: Sibling("Qwen/Qwen3-0.6B", 0.6e9)}

QWEN2 = Family(
    model_types=("qwen2",),
    describe=describe_qwen2,
    defaults=_DEFAULTS,
    harmless=("attention_bias",),
    gguf_architectures=("qwen2",),
    siblings=dict.fromkeys((151936, 152064), Sibling("Qwen/Qwen2.5-0.5B-Instruct", 0.49e9)),
)
# For text, the three-axis rope of Qwen3-VL is the plain one.
QWEN3 = Family(
    model_types=("qwen3", "qwen3_vl", "qwen3_vl_text"),
    describe=describe_qwen3,
    defaults=_DEFAULTS | {"head_dim": 128},
    gguf_architectures=("qwen3", "qwen3vl"),
    siblings=_SMALL_QWEN3,
)
QWEN3_MOE = Family(
    model_types=("qwen3_moe",),
    describe=describe_qwen3_moe,
    defaults=_DEFAULTS | {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8},
    harmless=("max_window_layers",),
    gguf_architectures=("qwen3moe",),
    siblings=_SMALL_QWEN3,
)


def _stacked(name: str, stack: tuple[str, ...] = ()) -> tuple[Stored, ...]:
    """The published experts are transposed. transformers tells that by their shape, and may save them either way."""
    return Stored(f"mlp.experts.{name}", stack), Stored(f"mlp.experts.{name}", stack, is_transposed=True)


QWEN3_VL_MOE = replace(
    QWEN3_MOE,
    model_types=("qwen3_vl_moe", "qwen3_vl_moe_text"),
    describe=partial(describe_qwen3_moe, always_renormalizes=True),
    defaults={
        "max_position_embeddings": 128000,
        "num_key_value_heads": 16,
        "rope_theta": 5e5,
        "num_experts": 60,
        "num_experts_per_tok": 4,
    },
    harmless=("norm_topk_prob",),
    names={
        **dict.fromkeys(EXPERT_GATE_UP, _stacked("gate_up_proj", EXPERT_GATE_UP)),
        "ffn_down_exps": _stacked("down_proj"),
    },
    gguf_architectures=("qwen3vlmoe",),
)
