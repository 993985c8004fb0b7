"""Folders that describe real models' shapes, for load_format="dummy"."""

import json
from pathlib import Path

import tokenizers

_KEYS = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim")
# Those, then the MLP's width, the vocabulary, and whether the head is the embedding.
SHAPES = {
    "Llama-3.1-70B": ("llama", (80, 8192, 64, 8, 128), 28672, 128256, False),
    "Llama-3.1-8B": ("llama", (32, 4096, 32, 8, 128), 14336, 128256, False),
    "Llama-3.2-1B": ("llama", (16, 2048, 32, 8, 64), 8192, 128256, True),
    "Qwen3-32B": ("qwen3", (64, 5120, 64, 8, 128), 25600, 151936, False),
    "Qwen3-0.6B": ("qwen3", (28, 1024, 16, 8, 128), 3072, 151936, True),
    "tiny": ("llama", (1, 32, 2, 1, 16), 64, 64, True),
}


def describe(name: str, root: Path, dtype: str) -> str:
    family, sizes, intermediate, vocab, tied = SHAPES[name]
    config = {"model_type": family, **dict(zip(_KEYS, sizes, strict=True)), "intermediate_size": intermediate}
    config |= {"vocab_size": vocab, "tie_word_embeddings": tied, "max_position_embeddings": 4096, "dtype": dtype}
    folder = root / name
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    words = tokenizers.models.WordLevel({f"w{index}": index for index in range(64)}, unk_token="w0")
    tokenizers.Tokenizer(words).save(str(folder / "tokenizer.json"))
    return str(folder)
