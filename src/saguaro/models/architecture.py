"""A model's shape, as data for the one decoder."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from saguaro.errors import ModelError
from saguaro.models.rope import Rope, read_rope
from saguaro.options import is_whole

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
HEAD = "lm_head.weight"
QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
ATTENTION_OUT = "self_attn.o_proj"
GATE_UP = ("mlp.gate_proj", "mlp.up_proj")
DOWN = "mlp.down_proj"


@dataclass(frozen=True)
class Family:
    defaults: Mapping[str, Any]  # what transformers assumes for keys that a config leaves out
    bias_keys: Mapping[str, tuple[str, ...]]  # config switches, and the projections that they give a bias
    head_norm: bool = False
    always_biased: tuple[str, ...] = ()


_ATTENTION_BIAS = {"attention_bias": (*QKV, ATTENTION_OUT)}
_QWEN_WINDOW = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
FAMILIES = {
    "llama": Family({"max_position_embeddings": 2048}, {**_ATTENTION_BIAS, "mlp_bias": (*GATE_UP, DOWN)}),
    "mistral": Family({"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}, {}),
    "qwen2": Family(
        {"max_position_embeddings": 32768, "num_key_value_heads": 32, **_QWEN_WINDOW}, {}, always_biased=QKV
    ),
    "qwen3": Family(
        {"max_position_embeddings": 32768, "head_dim": 128, "num_key_value_heads": 32, **_QWEN_WINDOW},
        _ATTENTION_BIAS,
        head_norm=True,
    ),
}


@dataclass(frozen=True)
class Architecture:
    family: str
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    max_positions: int
    is_windowed: bool  # it could go further with a sliding window, which below max_positions changes nothing
    eps: float
    rope: Rope
    tied: bool
    head_norm: bool
    biased: frozenset[str]

    def tensors(self) -> dict[str, tuple[int, ...]]:
        """The shape of every tensor that a checkpoint must hold, by its name in transformers."""
        query, kv = self.heads * self.head_dim, self.kv_heads * self.head_dim
        projections = {
            **{name: (width, self.hidden) for name, width in zip(QKV, (query, kv, kv), strict=True)},
            ATTENTION_OUT: (self.hidden, query),
            **dict.fromkeys(GATE_UP, (self.intermediate, self.hidden)),
            DOWN: (self.hidden, self.intermediate),
        }
        layer: dict[str, tuple[int, ...]] = {f"{name}.weight": shape for name, shape in projections.items()}
        layer |= {f"{name}.bias": projections[name][:1] for name in sorted(self.biased)}
        layer |= {f"{name}_layernorm.weight": (self.hidden,) for name in ("input", "post_attention")}
        if self.head_norm:
            layer |= {f"self_attn.{name}_norm.weight": (self.head_dim,) for name in "qk"}
        tables = [EMBEDDING] if self.tied else [EMBEDDING, HEAD]
        return {
            **dict.fromkeys(tables, (self.vocab, self.hidden)),
            **{f"model.layers.{i}.{name}": shape for i in range(self.layers) for name, shape in layer.items()},
            FINAL_NORM: (self.hidden,),
        }

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.tensors().values()))


def read_architecture(config: Mapping[str, Any]) -> Architecture:
    """Reads the contents of a config.json, as transformers v4 or v5 writes it."""
    kind = config.get("model_type")
    if any(config.get(key) for key in ("num_experts", "num_local_experts", "n_routed_experts")):
        raise ModelError(f"mixtures of experts, such as this {kind!r}, are not supported; use a dense model")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise ModelError(f"the architecture {kind!r} is not supported; these are: {', '.join(FAMILIES)}")
    family = FAMILIES[kind]
    config = {**family.defaults, **config}
    _refuse_unsupported(config)

    def size(key: str, default: int | None = None) -> int:
        value = default if config.get(key) is None else config[key]
        if value is None or not is_whole(value) or value < 1:
            raise ModelError(f"the config needs a positive whole number for {key}, not {value!r}")
        return int(value)

    hidden, heads = size("hidden_size"), size("num_attention_heads")
    kv_heads, head_dim = size("num_key_value_heads", heads), size("head_dim", hidden // heads)
    if heads % kv_heads or head_dim % 2 or head_dim > 4096:
        raise ModelError(f"the config has {heads} heads of size {head_dim} on {kv_heads} KV heads, which cannot be")
    max_positions = size("max_position_embeddings")
    try:
        rope, eps = read_rope(config, head_dim, max_positions), float(config.get("rms_norm_eps", 1e-6))
        windowed = _slides(config, size("num_hidden_layers"))
    except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise ModelError(f"the config has a missing or bad rope or norm setting: {error}") from None
    reach = max(max_positions, rope.reach)
    window = size("sliding_window") if windowed else reach
    return Architecture(
        family=kind,
        layers=size("num_hidden_layers"),
        hidden=hidden,
        intermediate=size("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocab=size("vocab_size"),
        max_positions=min(reach, window),
        is_windowed=window < reach,
        eps=eps,
        rope=rope,
        tied=bool(config.get("tie_word_embeddings")),
        head_norm=family.head_norm,
        biased=frozenset(name for key, names in family.bias_keys.items() if config.get(key) for name in names)
        | frozenset(family.always_biased),
    )


def _refuse_unsupported(config: Mapping[str, Any]) -> None:
    if described := config.get("quantization_config") or config.get("quantization"):
        method = described.get("quant_method", "mlx") if isinstance(described, dict) else described
        raise ModelError(
            f"the checkpoint is already quantised, as {method}, which is not supported; "
            "use a GGUF of the model, or the original with the quantization option"
        )
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise ModelError(f"the activation {config['hidden_act']!r} is not supported; only silu is")


def _slides(config: Mapping[str, Any], layers: int) -> bool:
    """Qwen has a switch for it, and then says in one of two ways which layers do."""
    if not config.get("sliding_window") or not config.get("use_sliding_window", True):
        return False
    if config.get("layer_types"):
        return "sliding_attention" in config["layer_types"]
    return bool(config.get("max_window_layers", 0) < layers)
