"""Gemma 3: five windowed layers to each full one, with a rope for each kind, and norms after each block."""

from saguaro.json_types import JsonMapping, JsonObject
from saguaro.models import usual
from saguaro.models.architecture import Architecture
from saguaro.models.blocks.feed_forward import Mlp
from saguaro.models.blocks.layer import Layer
from saguaro.models.config import Config
from saguaro.models.family import Family, GgufFile, Sibling
from saguaro.models.naming import SAFETENSORS, Naming, plus_one
from saguaro.models.rope import make_rope, rope_settings
from saguaro.models.usual import FULL, SLIDING

NAMES: Naming = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
# Published multimodal configs leave out every key that has its default.
DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "rope_theta": 1e6,
}
# Only the 27B scales its scores by hidden_size / heads. Its GGUF files do not say so, and llama.cpp goes by its depth.
_LAYERS_OF_27B = 62


def windowed_rope_settings(config: Config) -> JsonObject:
    """The rope of the windowed layers. It has a base of its own, and the config's scaling does not apply to it."""
    own = config.get("rope_parameters", {}).get(SLIDING, {})
    plain = {"rope_theta": config.get("rope_local_base_freq", 10000.0), "partial_rotary_factor": 1}
    return {"max_position_embeddings": config.size("max_position_embeddings"), **plain, **own}


def describe(config: Config) -> Architecture:
    config.refuse("use_bidirectional_attention")
    config.refuse("attn_logit_softcapping")
    dim = usual.head_dim(config)
    scale = config.size("query_pre_attn_scalar") ** -0.5
    full_rope = make_rope(rope_settings(config), dim)
    windowed_rope = make_rope(windowed_rope_settings(config), dim)
    period = config.count("sliding_window_pattern", config.get("_sliding_window_pattern", 6))
    mlp = Mlp(config.size("intermediate_size"), usual.activation(config, "hidden_activation"))
    layers = []
    for window in usual.windows(config, usual.all_but_every(period, config)):
        rope = windowed_rope if window else full_rope
        mixer = usual.attention(config, rope, window, scale=scale, has_head_norms=True)
        layers.append(Layer(mixer, mlp, has_post_norms=True))
    return usual.model(
        config,
        layers,
        biased=usual.biases(config, "attention_bias"),
        scales_by_width=True,
        logit_cap=config.number("final_logit_softcapping", 0),
    )


def from_gguf(file: GgufFile, common: JsonMapping) -> JsonMapping:
    scalar = common["head_dim"]
    if common["num_hidden_layers"] == _LAYERS_OF_27B:
        scalar = common["hidden_size"] // common["num_attention_heads"]
    config = {"query_pre_attn_scalar": scalar, "rope_local_base_freq": file.metadata.get("rope.freq_base_swa")}
    pattern = file.metadata.get("attention.sliding_window_pattern")  # a period, or whether each layer has a window
    if isinstance(pattern, list):
        return config | {"layer_types": [SLIDING if one else FULL for one in pattern]}
    return config | {"sliding_window_pattern": pattern}


GEMMA3 = Family(
    model_types=("gemma3", "gemma3_text"),
    describe=describe,
    defaults=DEFAULTS
    | {"vocab_size": 262208, "num_hidden_layers": 26, "query_pre_attn_scalar": 256, "sliding_window": 4096},
    names=plus_one({**SAFETENSORS, **NAMES}, *NAMES, "attn_norm", "attn_q_norm", "attn_k_norm", "output_norm"),
    gguf_architectures=("gemma3",),
    gguf_config=from_gguf,
    end_tokens=("<end_of_turn>", "<eos>"),
    siblings=dict.fromkeys((262144, 262208), Sibling("google/gemma-3-270m-it", 0.27e9)),
)
