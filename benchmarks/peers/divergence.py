"""How far each precision is from the model in float32: the mean KL divergence of the next token, on one text."""

import argparse
import itertools
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch

from saguaro.checkpoints.loader import load_decoder
from saguaro.checkpoints.precision import Precision
from saguaro.checkpoints.sources import open_model
from saguaro.kv.batch import Span
from saguaro.launch.capacity import make_pool
from saguaro.launch.models import load_tokenizer
from saguaro.machine.hardware import Hardware
from saguaro.ops.cpu import CpuBackend
from saguaro.prompt_files.reader import read_prompts
from saguaro.runtime.runner import Runner


def our_logits(model: str, precision: Precision, tokens: list[int]) -> torch.Tensor:
    backend, pool = CpuBackend(Hardware.detect().usable), make_pool(len(tokens), None)
    runner = Runner(load_decoder(open_model(model), backend, precision), backend, pool)
    return torch.as_tensor(runner.forward([Span(tokens, 0, list(range(pool.pages)), len(tokens))]))


def their_logits(python: str, gguf: str, tokens: list[int]) -> torch.Tensor:
    with tempfile.TemporaryDirectory() as folder:
        script, out = Path(__file__).with_name("llama_cpp_logits.py"), f"{folder}/logits.npy"
        subprocess.run([python, script, gguf, out, *map(str, tokens)], check=True)
        return torch.from_numpy(np.load(out))


def mixed_tokens(model: str, files: list[Path], count: int) -> list[int]:
    """One prompt from each file in turn."""
    prompts = itertools.chain.from_iterable(zip(*map(read_prompts, files), strict=False))
    return load_tokenizer(open_model(model)).encode("\n\n".join(map(str, prompts)))[:count]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--prompts", type=Path, nargs="+", required=True)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--python", help="one that has llama-cpp-python")
    parser.add_argument("--gguf", nargs="*", default=[], help="the same model, quantised by llama.cpp")
    options = parser.parse_args()

    tokens = mixed_tokens(options.model, options.prompts, options.tokens)
    exact = our_logits(options.model, Precision(dtype="float32"), tokens).log_softmax(-1)
    ours, theirs = partial(our_logits, options.model), partial(their_logits, options.python)
    runs = {"16 bits, with bfloat16 inputs where the CPU multiplies those": partial(ours, Precision())}
    runs |= {name: partial(ours, Precision(quantization=name)) for name in ("int8", "int4")}
    runs["an int8 KV cache"] = partial(ours, Precision(kv_cache_dtype="int8"))
    for path in options.gguf:
        runs[Path(path).name] = partial(our_logits, path, Precision())
        runs[f"{Path(path).name} in llama.cpp"] = partial(theirs, path)
    for name, run in runs.items():
        logits = run(tokens)
        divergence = (exact.exp() * (exact - logits.log_softmax(-1))).sum(-1)
        same = (exact.argmax(-1) == logits.argmax(-1)).float().mean()
        print(f"{name}: mean KL {divergence.mean():.5f} over {len(tokens)} positions, ", end="")
        print(f"{divergence[1:].mean():.5f} without the first; same top token {same:.1%}", flush=True)


if __name__ == "__main__":
    main()
