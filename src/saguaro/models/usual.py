"""Reads the keys that most configs share into blocks. A family passes whatever it does differently."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypedDict, Unpack

from saguaro.errors import ModelError
from saguaro.models.architecture import Architecture
from saguaro.models.blocks.attention import Attention
from saguaro.models.blocks.feed_forward import Experts, Mlp
from saguaro.models.blocks.layer import Layer
from saguaro.models.blocks.token_inputs import TokenInputs
from saguaro.models.config import Config
from saguaro.models.rope import Rope, make_rope, rope_settings
from saguaro.ops.rules import GELU, SILU, Activation, Routing

# The values of a config's layer_types.
FULL = "full_attention"
SLIDING = "sliding_attention"
QKV = ("attn_q", "attn_k", "attn_v")
# The largest kernel size that the CPU's convolution takes.
MAX_TAPS = 16

_ACTIVATIONS = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": GELU, "gelu_new": GELU}
_BIAS_SWITCHES = {"attention_bias": (*QKV, "attn_output"), "mlp_bias": ("ffn_gate", "ffn_up", "ffn_down")}


class AttentionChanges(TypedDict, total=False):
    """The fields of `Attention` that a family may set. That class says what each means."""

    head_dim: int
    kv_heads: int
    scale: float
    has_head_norms: bool
    has_value_norm: bool
    has_gate: bool
    has_sinks: bool
    values_are_keys: bool
    borrows_from: int | None
    growth: float
    growth_period: int


class ModelChanges(TypedDict, total=False):
    """The fields of `Architecture` that a family may set. That class says what each means."""

    eps: float
    tied: bool
    biased: frozenset[str]
    embedding_scale: float
    scales_by_width: bool
    token_inputs: TokenInputs | None
    logit_scale: float
    logit_cap: float


def head_dim(config: Config) -> int:
    return config.count("head_dim", config.size("hidden_size") // config.count("num_attention_heads"))


def attention(
    config: Config, rope: Rope | None = None, window: int = 0, **changes: Unpack[AttentionChanges]
) -> Attention:
    """Llama's attention, by default with the config's rope and no window."""
    heads = config.count("num_attention_heads")
    dim = changes.get("head_dim") or head_dim(config)
    kv_heads = changes.get("kv_heads") or config.count("num_key_value_heads", heads)
    if heads % kv_heads or dim % 2:
        raise ModelError(f"the config has {heads} heads of size {dim} on {kv_heads} KV heads, which cannot be")
    rope = rope or make_rope(rope_settings(config), dim)
    # A window as long as the longest context never hides a token, so the layer is treated as having none.
    if window >= max(config.size("max_position_embeddings"), rope.reach):
        window = 0
    return replace(Attention(heads, kv_heads, dim, rope, scale=dim**-0.5, window=window), **changes)


def window(config: Config) -> int:
    """The config's sliding window, or 0 if it has none."""
    return config.size("sliding_window", 0, minimum=0)


def windows(config: Config, slides: Iterable[bool]) -> list[int]:
    """Each layer's window, or 0 for full attention. `slides` says which have one if the config has no `layer_types`."""
    types = config.per_layer("layer_types", [SLIDING if one else FULL for one in slides], (FULL, SLIDING))
    size = window(config)
    return [size if kind == SLIDING else 0 for kind in types]


def all_but_every(period: int, config: Config) -> list[bool]:
    """A flag for each layer, which is false in the last of each period. With 3 it is true, true, false, and so on."""
    return [(index + 1) % period != 0 for index in config.layers]


def activation(config: Config, key: str = "hidden_act") -> Activation:
    name = config.get(key, "silu")
    if name not in _ACTIVATIONS:
        raise ModelError(f"the activation {name!r} is not supported; these are: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def mlp(config: Config, key: str = "intermediate_size") -> Mlp:
    return Mlp(config.size(key), activation(config))


def experts(config: Config, expert: Mlp, routing: Routing | None = None) -> Experts:
    """A mixture of experts that all have the shape of `expert`. By default a softmax routes among them."""
    # transformers reads either key, and does not always save the one that the published config has.
    count = config.count("num_local_experts", config.get("num_experts"))
    routing = routing or Routing(config.count("num_experts_per_tok"))
    if routing.chosen > count:
        raise ModelError(f"the config chooses {routing.chosen} of {count} experts, which cannot be")
    return Experts(expert, count, routing)


def biases(config: Config, *switches: str) -> frozenset[str]:
    """The roles that have a bias, by whichever of the keys attention_bias and mlp_bias the family honours."""
    return frozenset(role for switch in switches if config.flag(switch) for role in _BIAS_SWITCHES[switch])


def model(config: Config, layers: Sequence[Layer], **changes: Unpack[ModelChanges]) -> Architecture:
    """These layers between Llama's embedding, final norm and head."""
    config.refuse("is_causal", (None, True))
    reaches = [layer.mixer.rope.reach for layer in layers if isinstance(layer.mixer, Attention)]
    like_llama = Architecture(
        hidden=config.size("hidden_size"),
        vocab=config.size("vocab_size"),
        max_positions=max([config.size("max_position_embeddings"), *reaches]),
        eps=config.number("rms_norm_eps", 1e-6),
        layers=tuple(layers),
        tied=config.flag("tie_word_embeddings"),
    )
    return replace(like_llama, **changes)
