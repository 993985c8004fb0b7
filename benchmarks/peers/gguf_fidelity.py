"""Checks real GGUF files: our weights against the gguf package's, and our ids and top tokens against llama.cpp's."""

import argparse
import json
import subprocess
from pathlib import Path

import gguf
import numpy as np
import torch

from benchmarks.peers.divergence import mixed_tokens, our_logits, their_logits
from saguaro.checkpoints.gguf.checkpoint import GgufCheckpoint
from saguaro.checkpoints.precision import Precision
from saguaro.checkpoints.sources import open_model
from saguaro.launch.models import load_tokenizer
from saguaro.ops.blocks import QuantizedBlocks
from saguaro.prompt_files.reader import read_prompts

TEXTS = [
    "Ça coûte 12 345,67 €, n'est-ce pas? Größe: 3½. I'LL say it's e\u0301 or é.",
    "Кактус растёт медленно. Ο κάκτος. الصبار ينمو ببطء. कैक्टस धीरे बढ़ता है। กระบองเพชร",
    "仙人掌长得很慢。サボテンは２０２４年に咲いた。선인장 🌵👩‍🔬\u00a0!",
    "def f(x):\r\n\tif x  >= 0x1F:   \n\n\n        return {'a': [1,22,333,4444]}  # ok\n<|im_end|> <|im_start|>user",
]
_TOKENIZE = (
    "import json, sys, llama_cpp; model = llama_cpp.Llama(sys.argv[1], vocab_only=True, verbose=False);"
    "print(json.dumps([model.tokenize(text.encode(), True, True) for text in json.load(sys.stdin)]))"
)


def equal_weights(path: str) -> bool:
    checkpoint, stored = open_model(path), {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    assert isinstance(checkpoint, GgufCheckpoint)
    for name, needed in checkpoint.architecture.tensors.items():
        tensor = stored[checkpoint.index.expected(name).key]
        parts = (checkpoint.tensor(name, expert=expert) for expert in range(needed.experts or 1))
        ours = np.concatenate(
            [part.dequantize() if isinstance(part, QuantizedBlocks) else part.float().numpy() for part in parts]
        )
        theirs = gguf.dequantize(tensor.data, tensor.tensor_type).reshape(ours.shape)
        # Queries and keys may come in another order of rows, which the logits check.
        if name.role in ("attn_q", "attn_k"):
            ours, theirs = np.sort(ours, 0), np.sort(theirs, 0)
        if not np.array_equal(ours, theirs):
            return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--python", required=True, help="one that has llama-cpp-python")
    parser.add_argument("--prompts", type=Path, nargs="+", required=True)
    parser.add_argument("--tokens", type=int, default=2048)
    options = parser.parse_args()
    texts = TEXTS + [str(prompt) for file in options.prompts for prompt in read_prompts(file)]
    for path in options.files:
        command, tokenizer = [options.python, "-c", _TOKENIZE, path], load_tokenizer(open_model(path))
        theirs = json.loads(subprocess.check_output(command, input=json.dumps(texts), text=True))
        same_ids = sum(tokenizer.encode(text) == ids for text, ids in zip(texts, theirs, strict=True))
        tokens = mixed_tokens(path, options.prompts, options.tokens)
        tops = (
            logits.argmax(-1)
            for logits in (our_logits(path, Precision(), tokens), their_logits(options.python, path, tokens))
        )
        print(
            f"{Path(path).name}: equal weights {equal_weights(path)}, equal ids for {same_ids} of {len(texts)} texts, "
            f"same top token {torch.eq(*tops).float().mean():.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
