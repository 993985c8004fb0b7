"""How far each precision is from the 16-bit model: the mean KL divergence of the next token, on one text."""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.recording import read_scored
from saguaro.kv.batch import Span
from saguaro.launch.capacity import make_pool
from saguaro.machine.hardware import Hardware
from saguaro.models.loader import load_decoder
from saguaro.models.precision import Precision
from saguaro.models.sources import open_model
from saguaro.ops.cpu import CpuBackend
from saguaro.runtime.runner import Runner


def our_logits(model: str, quantization: str, tokens: list[int]) -> torch.Tensor:
    backend, pool = CpuBackend(Hardware.detect().usable), make_pool(len(tokens), None)
    runner = Runner(load_decoder(open_model(model), backend, Precision(quantization=quantization)), backend, pool)
    return torch.as_tensor(runner.forward([Span(tokens, 0, list(range(pool.pages)), len(tokens))]))


def their_logits(python: str, gguf: str, tokens: list[int]) -> torch.Tensor:
    with tempfile.TemporaryDirectory() as folder:
        script, out = Path(__file__).with_name("llama_cpp_logits.py"), f"{folder}/logits.npy"
        subprocess.run([python, script, gguf, out, *map(str, tokens)], check=True)
        return torch.from_numpy(np.load(out))


def recorded_tokens(recording: Path, count: int) -> list[int]:
    """One conversation from each set of prompts in turn."""
    recorded = read_scored(recording)
    texts = [one.text for start in range(4) for one in recorded[start::4]]
    return [token for text in texts for token in text.prompt + text.output][:count]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--recording", type=Path, default=Path("build/studies/scores-0.0.json"), help="from studies.py")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--python", help="one that has llama-cpp-python")
    parser.add_argument("--gguf", nargs="*", default=[], help="the same model, quantised by llama.cpp")
    options = parser.parse_args()

    tokens = recorded_tokens(options.recording, options.tokens)
    exact = our_logits(options.model, "none", tokens).log_softmax(-1)
    for name in ("int8", "int4", *options.gguf):
        logits = (
            their_logits(options.python, name, tokens)
            if name in options.gguf
            else our_logits(options.model, name, tokens)
        )
        divergence = (exact.exp() * (exact - logits.log_softmax(-1))).sum(-1)
        same = (exact.argmax(-1) == logits.argmax(-1)).float().mean()
        print(f"{Path(name).name}: mean KL {divergence.mean():.5f} over {len(tokens)} positions, ", end="")
        print(f"{divergence[1:].mean():.5f} without the first; same top token {same:.1%}", flush=True)


if __name__ == "__main__":
    main()
