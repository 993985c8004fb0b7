"""Plain greedy decoding of one sequence by other engines, on random weights of the same shape."""

import importlib.util
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from torch._dynamo.utils import counters
from transformers.generation.streamers import BaseStreamer

from benchmarks.gpu.results import Row, skipped
from benchmarks.gpu.sizes import Size


class _TokenClock(BaseStreamer):
    """Notes when `generate` hands over the prompt, and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def time_transformers(folder: str, size: Size) -> Iterator[Row]:
    """With a static cache, for which `generate` runs its decoding step under torch.compile."""
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device(size.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=config.dtype).eval()
        prompt = torch.ones(1, size.context, dtype=torch.long)
    # The first turn compiles, and the second captures its CUDA graph.
    for _ in range(3):
        clock = _TokenClock()
        model.generate(
            prompt,
            attention_mask=prompt,
            do_sample=False,
            min_new_tokens=size.tokens,
            max_new_tokens=size.tokens,
            cache_implementation="static",
            compile_config=_compile_config(size),
            streamer=clock,
        )
    _, first_s, *later = clock.times
    yield {
        "mode": "ar",
        "cache": "static",
        "is_compiled": counters["stats"]["unique_graphs"] > 0,
        "tokens_per_second": len(later) / (later[-1] - first_s),
    }


def _compile_config(size: Size) -> transformers.CompileConfig:
    if not size.is_tiny:
        return transformers.CompileConfig(mode="reduce-overhead")
    # This traces the step as on a GPU, but generates no code for it. By itself `generate` would not compile on a CPU.
    config = transformers.CompileConfig(backend="aot_eager", mode=None)  # type: ignore[arg-type]
    config._compile_all_devices = True  # type: ignore[assignment]
    return config


def time_vllm(folder: str, size: Size) -> Iterator[Row]:
    if importlib.util.find_spec("vllm") is None:
        yield skipped("vLLM is not installed")
        return
    if size.is_tiny:
        yield skipped("vLLM is only run on a GPU")
        return
    # vLLM pins its own packages, so it runs on the host's and not on those that the bundle puts on the path.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = Path(folder, "vllm.json")
    script = Path(__file__).with_name("vllm_baseline.py")
    command = [sys.executable, "-P", str(script), folder, str(size.context), str(size.tokens), str(result)]
    subprocess.run(command, env=environment, check=True)
    yield {"mode": "ar"} | json.loads(result.read_text())
