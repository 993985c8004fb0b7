"""Reads the keys that most configs share into blocks. A family passes whatever it does differently."""

from collections.abc import Iterable, Sequence
from typing import Any

from saguaro.errors import ModelError
from saguaro.models.architecture import Architecture
from saguaro.models.blocks.attention import Attention
from saguaro.models.blocks.feed_forward import Experts, Mlp
from saguaro.models.blocks.layer import Layer
from saguaro.models.config import Config
from saguaro.models.rope import Rope, make_rope, rope_settings
from saguaro.ops.rules import GELU, SILU, Activation, Routing

FULL, SLIDING = "full_attention", "sliding_attention"
QKV = ("attn_q", "attn_k", "attn_v")
# The most that the CPU's convolution takes.
MOST_TAPS = 16

_ACTIVATIONS = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": GELU, "gelu_new": GELU}
_BIAS_SWITCHES = {"attention_bias": (*QKV, "attn_output"), "mlp_bias": ("ffn_gate", "ffn_up", "ffn_down")}


def head_dim(config: Config) -> int:
    return config.count("head_dim", config.size("hidden_size") // config.count("num_attention_heads"))


def attention(config: Config, rope: Rope | None = None, window: int = 0, **changes: Any) -> Attention:
    heads, dim = config.count("num_attention_heads"), changes.pop("head_dim", None) or head_dim(config)
    kv_heads = changes.pop("kv_heads", None) or config.count("num_key_value_heads", heads)
    if heads % kv_heads or dim % 2:
        raise ModelError(f"the config has {heads} heads of size {dim} on {kv_heads} KV heads, which cannot be")
    rope = rope or make_rope(rope_settings(config), dim)
    # A window that no context can leave is none.
    window = window if window < max(config.size("max_position_embeddings"), rope.reach) else 0
    return Attention(heads, kv_heads, dim, rope, changes.pop("scale", dim**-0.5), window, **changes)


def window(config: Config) -> int:
    return config.size("sliding_window", 0, least=0)


def windows(config: Config, slides: Iterable[bool]) -> list[int]:
    """Each layer's window, by `layer_types`, or without that by `slides`."""
    types = config.per_layer("layer_types", [SLIDING if one else FULL for one in slides], (FULL, SLIDING))
    size = window(config)
    return [size if kind == SLIDING else 0 for kind in types]


def all_but_every(period: int, config: Config) -> list[bool]:
    """True for each layer but the last of each period."""
    return [(index + 1) % period != 0 for index in config.layers]


def activation(config: Config, key: str = "hidden_act") -> Activation:
    name = config.get(key, "silu")
    if name not in _ACTIVATIONS:
        raise ModelError(f"the activation {name!r} is not supported; these are: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def mlp(config: Config, key: str = "intermediate_size") -> Mlp:
    return Mlp(config.size(key), activation(config))


def experts(config: Config, expert: Mlp, routing: Routing | None = None, **changes: Any) -> Experts:
    # transformers takes either name, and saves a different one from that which is published.
    count = config.count("num_local_experts", config.get("num_experts"))
    routing = routing or Routing(config.count("num_experts_per_tok"))
    if routing.chosen > count:
        raise ModelError(f"the config chooses {routing.chosen} of {count} experts, which cannot be")
    return Experts(expert, count, routing, **changes)


def biases(config: Config, *switches: str) -> frozenset[str]:
    return frozenset(role for switch in switches if config.flag(switch) for role in _BIAS_SWITCHES[switch])


def model(config: Config, layers: Sequence[Layer], **changes: Any) -> Architecture:
    config.refuse("is_causal", (None, True))
    reaches = [layer.mixer.rope.reach for layer in layers if isinstance(layer.mixer, Attention)]
    fields: dict[str, Any] = {
        "hidden": config.size("hidden_size"),
        "vocab": config.size("vocab_size"),
        "max_positions": max([config.size("max_position_embeddings"), *reaches]),
        "eps": config.number("rms_norm_eps", 1e-6),
        "layers": tuple(layers),
        "tied": config.flag("tie_word_embeddings"),
    }
    return Architecture(**fields | changes)
