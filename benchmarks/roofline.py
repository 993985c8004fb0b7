"""Times whole passes against this machine's limit: max(bytes / bandwidth, multiply-adds / peak rate).

The ceilings are measured between the passes, since a shared machine drifts. It needs a C++ compiler.
"""

import argparse
import ctypes
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

from saguaro.kv.batch import Span
from saguaro.kv.pages import PAGE_SIZE, PagePool
from saguaro.launch.capacity import CPU_ROWS
from saguaro.machine.hardware import Hardware, cpu_name
from saguaro.models.blocks.weights import Name
from saguaro.models.loader import load_decoder
from saguaro.models.precision import Precision
from saguaro.models.sources import open_model
from saguaro.ops.cpu import CpuBackend
from saguaro.ops.cpu_memory import Arena
from saguaro.runtime.runner import Runner

READ_BYTES = 1 << 30  # far more than any cache holds

AFTER_ATTENTION = ("attn_output", "ffn_gate", "ffn_up", "ffn_down")


class Ceilings:
    def __init__(self, cpus: list[int]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            source, library = Path(__file__).with_name("ceilings.cpp"), f"{folder}/ceilings.so"
            flags = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
            subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True)
            self._library = ctypes.CDLL(library)
        self._cpus = cpus
        self._threads = ThreadPoolExecutor(len(cpus))
        self._memory = Arena().take(len(cpus), READ_BYTES // len(cpus) // 4096 * 4096)
        self._memory[:] = 1
        patterns = [(streams, ahead) for streams in (1, 2, 4, 8) for ahead in (0, 512, 1536, 4096)]
        self._pattern = max(patterns, key=lambda pattern: median(self._read(pattern) for _ in range(3)))

    def bytes_per_s(self) -> float:
        return self._read(self._pattern)

    def multiplies_per_s(self, integers: bool) -> float:
        function = self._library.multiply_bytes if integers else self._library.multiply_floats
        function.restype = ctypes.c_double
        return self._rate(lambda index: function(ctypes.c_long(8_000_000)))

    def _read(self, pattern: tuple[int, int]) -> float:
        def read(index: int) -> float:
            part = self._memory[index]
            self._library.read_memory(ctypes.c_void_p(part.ctypes.data), ctypes.c_size_t(len(part)), *pattern)
            return len(part)

        return self._rate(read)

    def _rate(self, work: Callable[[int], float]) -> float:
        def pinned(index: int) -> float:
            if hasattr(os, "sched_setaffinity"):
                os.sched_setaffinity(0, [self._cpus[index]])
            start = time.perf_counter()
            return work(index) / (time.perf_counter() - start)

        return sum(self._threads.map(pinned, range(len(self._cpus))))


def run_pass(runner: Runner, start: int, rows: int, outputs: int) -> None:
    pages = list(range(runner.pool.pages))
    for first in range(0, rows, CPU_ROWS):
        end = min(rows, first + CPU_ROWS)
        runner.forward([Span(list(range(first, end)), start + first, pages, outputs if end == rows else 0)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantization", nargs="+", default=["none", "int8", "int4"])
    parser.add_argument("--rows", type=int, nargs="+", default=[*range(1, 17), 512], help="over 64 is a prefill")
    parser.add_argument("--context", type=int, default=64, help="tokens before the rows that are not a prefill")
    parser.add_argument("--threads", type=int, default=Hardware.detect().usable)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()

    cpus = [core.cpus[0] for core in Hardware.detect().cores[: options.threads]]
    ceilings, backend, checkpoint = Ceilings(cpus), CpuBackend(len(cpus), cpus), open_model(options.model)
    shape = checkpoint.architecture
    head = shape.vocab * shape.hidden
    body = shape.parameters - head * (1 if shape.tied else 2)
    print(f"{options.model} on {cpu_name()}, {backend.isa}, {len(cpus)} threads; medians of {options.repeats}")
    print("weights  rows   pass ms  limit ms  share  bound by   GB/s  G multiply-adds/s")
    for quantization in options.quantization:
        precision = Precision(quantization=quantization)
        pool = PagePool((options.context + max(options.rows)) // PAGE_SIZE + 1)
        runner = Runner(load_decoder(checkpoint, backend, precision), backend, pool)
        run_pass(runner, 0, options.context, 0)
        for rows in options.rows:
            start, outputs = (0, 1) if rows > 64 else (options.context, rows)
            timed = partial(run_pass, runner, start, rows, outputs)
            samples = []
            for _ in range(options.repeats):
                limits = ceilings.bytes_per_s(), ceilings.multiplies_per_s(quantization != "none")
                began = time.perf_counter()
                timed()
                samples.append((time.perf_counter() - began, *limits))
            pass_s, bandwidth, rate = map(median, zip(*samples, strict=True))
            weight_bytes = precision.weight_bytes(checkpoint) * (body + head) / shape.parameters
            reading_s = (weight_bytes + start * precision.cache_bytes(checkpoint).token) / bandwidth
            # Rows that want no logits skip the head, and all of the last layer but its keys and values.
            skipped = sum(shape.tensors[Name(role, len(shape.layers) - 1)].size for role in AFTER_ATTENTION)
            limit_s = max(reading_s, (rows * (body - skipped) + outputs * (head + skipped)) / rate)
            print(
                f"{quantization:7} {rows:5} {1e3 * pass_s:9.1f} {1e3 * limit_s:9.1f} {limit_s / pass_s:6.0%}  "
                f"{'memory' if limit_s == reading_s else 'multiply':8} {bandwidth / 1e9:6.1f} {rate / 1e9:8.0f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
