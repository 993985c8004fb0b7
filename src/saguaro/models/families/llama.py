"""Llama 2 and 3, and the many models of their shape."""

from saguaro.models import usual
from saguaro.models.architecture import Architecture
from saguaro.models.blocks.layer import Layer
from saguaro.models.config import Config
from saguaro.models.family import Family, Sibling
from saguaro.models.naming import GGUF_LIKE_LLAMA


def describe(config: Config) -> Architecture:
    # GGUF files of Mistral call their architecture llama, so only a GGUF file can have a window here.
    mixer = usual.attention(config, window=config.size("gguf_window", 0, minimum=0))
    layer = Layer(mixer, usual.mlp(config))
    biased = usual.biases(config, "attention_bias", "mlp_bias")
    return usual.model(config, [layer for _ in config.layers], biased=biased)


LLAMA = Family(
    model_types=("llama", "idefics3", "smolvlm"),
    describe=describe,
    defaults={"max_position_embeddings": 2048},
    gguf_architectures=("llama",),
    gguf_names=GGUF_LIKE_LLAMA,
    gguf_config=lambda file, common: {"gguf_window": common["sliding_window"], "sliding_window": None},
    siblings={
        128256: Sibling("meta-llama/Llama-3.2-1B-Instruct", 1.24e9),
        49152: Sibling("HuggingFaceTB/SmolLM2-135M-Instruct", 0.135e9),
    },
)
