"""The engine's own time and memory at the usual size of a job and at ten times that, on a nearly free model."""

import argparse
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.gpu.shapes import describe
from saguaro import LLM, SamplingParams

# Requests, and the tokens of each one's prompt and output.
JOBS = {"prompt": (20, 400, 4), "output": (4, 20, 400), "requests": (1000, 20, 8)}
_GROWS = {"requests": 0, "prompt": 1, "output": 2}


def run(mode: str, requests: int, prompt: int, output: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as root:
        folder = describe("tiny", Path(root), "float32")
        with LLM(folder, folder, mode=mode, lookahead=3, load_format="dummy", enable_prefix_caching=False) as llm:
            prompts = [[(index + place * place) % 64 for place in range(prompt)] for index in range(requests)]
            params = SamplingParams(seed=1, max_tokens=output, frequency_penalty=0.1, stop="never")
            before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
            llm.generate(prompts, params)
            return time.perf_counter() - start, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", default="ssd")
    options = parser.parse_args()
    for name, usual in JOBS.items():
        for factor in (1, 10):
            sizes = [size * (factor if index == _GROWS[name] else 1) for index, size in enumerate(usual)]
            with ProcessPoolExecutor(1) as fresh:
                seconds, megabytes = fresh.submit(run, options.mode, *sizes).result()
            print(f"{name} x {factor}, {sizes}: {seconds:.2f} s, peak memory grew by {megabytes:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
