"""From a GGUF file's metadata to the config of the transformers model that it was made from."""

from saguaro.errors import ModelError
from saguaro.json_types import JsonMapping, JsonObject
from saguaro.models.config import Config
from saguaro.models.family import GgufFile

_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "final_logit_softcapping": "final_logit_softcapping",
}
_ROPE_KEYS = {
    "rope_theta": "freq_base",
    "original_max_position_embeddings": "scaling.original_context_length",
    "beta_fast": "scaling.yarn_beta_fast",
    "beta_slow": "scaling.yarn_beta_slow",
    "truncate": "scaling.yarn_truncate",
    "attention_factor": "scaling.yarn_attn_factor",
    "mscale_all_dim": "scaling.yarn_log_multiplier",
}
# The starts of keys that change nothing in text.
_HARMLESS = (
    # They repeat what the tensors' shapes say, and a tensor that is not used is refused.
    "attention.value_length",
    "expert_shared_feed_forward_length",
    # They concern images.
    "rope.dimension_sections",
    "rope.section_order",
    "n_deepstack_layers",
    "deepstack_mapping",
    # They concern the use of a model for embeddings or labels.
    "pooling_type",
    "classifier.",
    # Converters copy or note them, and llama.cpp does not use them in these architectures.
    "attention.layer_norm_epsilon",
    "rope.scaling.finetuned",
    "tensor_data_layout",
)
# At these values, the keys ask for what is done anyway.
_NEUTRAL = {
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "expert_gating_func": 1,  # softmax
    "expert_weights_scale": 1,
    "expert_group_count": 1,
    "expert_group_used_count": 1,
}
# Every file's config has these, but only some families have a place for them.
_OF_SOME_FAMILIES = ("sliding_window", "final_logit_softcapping")
# The starts of keys that are not under the architecture's name, and yet change the weights' meaning or the tokens.
_UNSUPPORTED = (
    "prism.",
    "tokenizer.ggml.normalizer.lowercase",
    "tokenizer.ggml.normalizer.strip_accents",
)


def common_config(file: GgufFile, rope_divisors: list[float] | None) -> JsonObject:
    metadata = file.metadata
    config = {ours: metadata.get(theirs) for ours, theirs in _KEYS.items()}
    width_per_head = metadata.size("embedding_length") // metadata.count("attention.head_count")
    head_dim = metadata.count("attention.key_length", width_per_head)
    metadata.get("vocab_size")  # the embedding's rows say it too
    rope = _rope(metadata)
    if rope_divisors:
        rope["divisors"] = rope_divisors
    if turning := metadata.get("rope.dimension_count"):
        rope["partial_rotary_factor"] = turning / head_dim
    return config | {
        # The blocks of a multi-token head come last, and are no part of the decoder.
        "num_hidden_layers": metadata.count("block_count") - metadata.count("nextn_predict_layers", 0, minimum=0),
        "head_dim": head_dim,
        "vocab_size": (file.shapes.get("token_embd.weight") or [1])[0],
        "tie_word_embeddings": "output.weight" not in file.shapes,
        "is_causal": metadata.get("attention.causal"),
        "norm_topk_prob": metadata.get("expert_weights_norm", True),
        "rope_parameters": rope,
    }


def refuse_unread(metadata: JsonMapping, own: Config, config: Config) -> None:
    """A key that nothing asked for may be arithmetic that we would leave out.

    `own` is the metadata under the architecture's name, and `config` is what the family was given.
    """
    unread = {key: value for key, value in own.unread().items() if not key.startswith(_HARMLESS)}
    unread = {key: value for key, value in unread.items() if _NEUTRAL.get(key) != value}
    unread |= {_KEYS[key]: value for key, value in config.unread().items() if key in _OF_SOME_FAMILIES}
    unread |= {key: value for key, value in metadata.items() if value and key.startswith(_UNSUPPORTED)}
    if unread:
        named = ", ".join(f"{key} = {value!r:.40}" for key, value in unread.items())
        raise ModelError(f"these settings may change its text, and are not supported in this architecture: {named}")


def _rope(metadata: Config) -> JsonObject:
    settings = {ours: metadata.get(f"rope.{theirs}") for ours, theirs in _ROPE_KEYS.items()}
    # llama.cpp takes a factor with no type to be linear.
    kind = metadata.get("rope.scaling.type", "linear")
    factor = metadata.get("rope.scaling.factor", metadata.get("rope.scale_linear"))
    if kind != "none" and (factor or kind not in ("linear", "yarn")):
        settings |= {"rope_type": kind, "factor": factor, "mscale": 1}
    else:
        settings["rope_type"] = "default"
    return {key: value for key, value in settings.items() if value is not None}
