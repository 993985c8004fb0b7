"""SmolLM3: Llama, with no rope in every fourth layer."""

from saguaro.models import usual
from saguaro.models.architecture import Architecture
from saguaro.models.blocks.layer import Layer
from saguaro.models.config import Config
from saguaro.models.family import Family, Sibling
from saguaro.models.naming import GGUF_LIKE_LLAMA
from saguaro.models.rope import Rope


def describe(config: Config) -> Architecture:
    usual_pattern = usual.all_but_every(config.count("no_rope_layer_interval", 4), config)
    # Despite the key's name, a 1 in it marks a layer that has rope.
    has_rope = config.per_layer("no_rope_layers", usual_pattern, (0, 1))
    windows = usual.windows(config, [config.flag("use_sliding_window") and not one for one in has_rope])
    ropes = [None if one else Rope.none(usual.head_dim(config)) for one in has_rope]
    mixers = [usual.attention(config, rope, window) for rope, window in zip(ropes, windows, strict=True)]
    layers = [Layer(mixer, usual.mlp(config)) for mixer in mixers]
    return usual.model(config, layers, biased=usual.biases(config, "attention_bias", "mlp_bias"))


SMOLLM3 = Family(
    model_types=("smollm3",),
    describe=describe,
    defaults={
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    },
    harmless=("max_window_layers",),
    gguf_architectures=("smollm3",),
    gguf_names=GGUF_LIKE_LLAMA,
    gguf_config=lambda file, common: {"no_rope_layers": file.metadata.get("attention.rope_pattern")},
    siblings={128256: Sibling("HuggingFaceTB/SmolLM2-135M-Instruct", 0.135e9)},  # with another tokenizer
)
