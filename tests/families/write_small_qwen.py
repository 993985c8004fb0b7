"""Writes random weights in the shape of Qwen3.5-0.8B, for timing: PREFIX gives PREFIX-Q8_0.gguf and -Q4_0.gguf."""

import sys

from gguf import GGMLQuantizationType as Kind

from tests import tiny
from tests.families.cases import delta_net
from tests.gguf_writer import tokenizer_settings, write

VOCAB = 248320
SHAPE = delta_net(16, 16, 128, 128) | {
    "vocab_size": VOCAB,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "initializer_range": 0.02,
    "tie_word_embeddings": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10]},
}

if __name__ == "__main__":
    model, settings = tiny.random_model("qwen3_5_text", **SHAPE), tokenizer_settings()
    settings["tokenizer.ggml.tokens"] += [f"w{token}" for token in range(tiny.VOCAB, VOCAB)]
    settings["tokenizer.ggml.token_type"] += [1] * (VOCAB - tiny.VOCAB)
    settings["tokenizer.chat_template"] = "{% for message in messages %}{{ message.content }}{% endfor %}"
    for kind in (Kind.Q8_0, Kind.Q4_0):
        write(model, f"{sys.argv[1]}-{kind.name}.gguf", lambda name, kind=kind: kind, settings)
