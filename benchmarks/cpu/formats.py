"""A real model in each published format: its distance from the library's own weights, and its speed of decoding.

    python -m benchmarks.cpu.formats HuggingFaceTB/SmolLM2-135M-Instruct

It needs the packages of the tests. Each format takes turns with Saguaro's own of the same width.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
import transformers

from saguaro.checkpoints.checkpoint import Checkpoint
from saguaro.checkpoints.loader import load_decoder
from saguaro.checkpoints.precision import Precision
from saguaro.checkpoints.sources import open_model
from saguaro.config import Settings
from saguaro.kv.batch import Span
from saguaro.launch.capacity import make_pool
from saguaro.machine.hardware import Hardware
from saguaro.machine.placement import ON_CPU, make_backend, taking_turns
from saguaro.models.blocks.weights import Kind
from saguaro.runtime.runner import Runner
from tests.models import quantized_files

_TEXT = "The sky is blue because the air scatters short waves of light more than long ones, as Rayleigh showed in 1871."
_TURNS = 200


def runner_of(checkpoint: Checkpoint, precision: Precision, backend_name: str = "auto") -> Runner:
    backend = make_backend(taking_turns(Settings("any"), Hardware.detect(), ON_CPU).target, backend_name)
    return Runner(load_decoder(checkpoint, backend, precision), backend, make_pool(64, None))


def distance(runner: Runner, tokens: list[int], expected: torch.Tensor) -> dict[str, float]:
    logits = torch.as_tensor(runner.forward([Span(tokens, 0, [0, 1, 2, 3], len(tokens))]))
    divergence = torch.nn.functional.kl_div(
        logits.log_softmax(1), expected.log_softmax(1), reduction="batchmean", log_target=True
    )
    return {"largest": float((logits - expected).abs().max()), "divergence": float(divergence)}


def speed_ratio(ours: Runner, theirs: Runner) -> float:
    """Of single rows, from the medians."""
    seconds: tuple[list[float], list[float]] = ([], [])
    for _ in range(_TURNS):
        for runner, own in zip((ours, theirs), seconds, strict=True):
            start_s = time.perf_counter()
            runner.dummy_run(1)
            own.append(time.perf_counter() - start_s)
    return median(seconds[0]) / median(seconds[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--formats", nargs="+", default=quantized_files.FORMATS)
    parser.add_argument("--group", type=int, default=64, help="it must divide the model's widths")
    options = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype="auto").requires_grad_(False)
    tokens = transformers.AutoTokenizer.from_pretrained(options.model).encode(_TEXT)
    plain = open_model(options.model)
    plain.is_worth_caching = False
    own_formats = {bits: runner_of(plain, _OnlyMatrices(quantization=f"int{bits}")) for bits in (4, 8)}
    for name in options.formats:
        with tempfile.TemporaryDirectory() as folder:
            expected = quantized_files.write(model, Path(folder), name, options.group)(torch.tensor([tokens])).logits[0]
            checkpoint = open_model(folder)
            checkpoint.is_worth_caching = False
            exact = runner_of(checkpoint, Precision(kv_cache_dtype="float32"), "torch")
            native = runner_of(checkpoint, Precision())
            [bits] = {encoding.bits for encoding in checkpoint.quantized_encodings().values()}
        distances = {"torch": distance(exact, tokens, expected), "native": distance(native, tokens, expected)}
        print(json.dumps({"format": name, **distances, "speed": speed_ratio(own_formats[bits], native)}), flush=True)


class _OnlyMatrices(Precision):
    """Published checkpoints leave the embedding as it is, so ours does too for this comparison."""

    def bits(self, kind: Kind) -> int | None:
        return super().bits(kind) if kind == "matrix" else None


if __name__ == "__main__":
    main()
