"""Times whole passes against this machine's limit: max(bytes / bandwidth, multiply-adds / peak rate).

The ceilings are measured between the passes, since a shared machine drifts. It needs a C++ compiler.
"""

import argparse
import ctypes
import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

from saguaro.checkpoints.checkpoint import Checkpoint
from saguaro.checkpoints.loader import load_decoder
from saguaro.checkpoints.precision import Precision
from saguaro.checkpoints.sources import open_model
from saguaro.kv.batch import Span
from saguaro.kv.pages import PAGE_SIZE, PagePool
from saguaro.machine.device import Cpu
from saguaro.machine.hardware import Hardware, cpu_name
from saguaro.models.blocks.weights import EMBEDDING, Name
from saguaro.ops.cpu import CpuBackend
from saguaro.ops.cpu_memory import Arena
from saguaro.runtime.runner import Runner

READ_BYTES = 1 << 30  # far more than any cache holds
_CHUNKS = 64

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
        # Pages that hold the same bytes may be merged by a hypervisor, and would then come from a cache.
        self._memory = Arena().take(_CHUNKS, READ_BYTES // _CHUNKS)
        self._memory.view(np.uint64)[:] = np.arange(READ_BYTES // 8).reshape(_CHUNKS, -1)
        # The best two ways to read. They take turns, since the machine drifts.
        patterns = [(streams, ahead) for streams in (1, 2, 4) for ahead in (0, 1024, 3072)]
        turns = [[self._read(pattern) for pattern in patterns] for _ in range(5)]
        speeds = dict(zip(patterns, map(median, zip(*turns, strict=True)), strict=True))
        self._patterns = sorted(speeds, key=speeds.__getitem__)[-2:]

    def bytes_per_s(self) -> float:
        return max(map(self._read, self._patterns))

    def multiplies_per_s(self, integers: bool) -> float:
        function = self._library.multiply_bytes if integers else self._library.multiply_floats
        function.restype = ctypes.c_double
        return self._rate(lambda chunk: function(ctypes.c_long(200_000)))

    def _read(self, pattern: tuple[int, int]) -> float:
        def read(chunk: int) -> float:
            part = self._memory[chunk]
            self._library.read_memory(ctypes.c_void_p(part.ctypes.data), ctypes.c_size_t(len(part)), *pattern)
            return len(part)

        return self._rate(read)

    def _rate(self, work: Callable[[int], float]) -> float:
        """The threads share the chunks as the kernels' do, so that all are busy for the whole of the time."""
        chunks, together = iter(range(_CHUNKS)), threading.Barrier(len(self._cpus))

        def pinned(cpu: int) -> tuple[float, float, float]:
            if hasattr(os, "sched_setaffinity"):
                os.sched_setaffinity(0, [cpu])
            together.wait()
            return time.perf_counter(), sum(map(work, chunks)), time.perf_counter()

        starts, amounts, ends = zip(*self._threads.map(pinned, self._cpus), strict=True)
        return float(sum(amounts) / (max(ends) - min(starts)))


def run_pass(runner: Runner, start: int, rows: int, outputs: int, pass_rows: int) -> None:
    pages = list(range(runner.pool.pages))
    for first in range(0, rows, pass_rows):
        end = min(rows, first + pass_rows)
        runner.forward([Span(list(range(first, end)), start + first, pages, outputs if end == rows else 0)])


class Case(NamedTuple):
    name: str
    start: int
    rows: int
    outputs: int
    pass_rows: int


def limits_s(checkpoint: Checkpoint, precision: Precision, case: Case, bandwidth: float, rate: float) -> list[float]:
    """The least times for reading and for multiplying."""
    shape, sizes = checkpoint.architecture, precision.tensor_bytes(checkpoint)
    head = shape.vocab * shape.hidden
    body = shape.parameters - head * (1 if shape.tied else 2)
    read_bytes = sum(sizes.values()) - (0 if shape.tied else sizes[EMBEDDING])
    read_bytes += case.start * precision.cache_bytes(checkpoint).token
    # Rows that want no logits skip the head, and all of the last layer but its keys and values.
    skipped = sum(shape.tensors[Name(role, len(shape.layers) - 1)].size for role in AFTER_ATTENTION)
    return [read_bytes / bandwidth, (case.rows * (body - skipped) + case.outputs * (head + skipped)) / rate]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="dense ones")
    parser.add_argument("--quantization", default="none")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 4, 8, 16])
    parser.add_argument("--context", type=int, default=32, help="tokens before those rows")
    parser.add_argument("--prompt", type=int, default=256, help="its tokens")
    parser.add_argument("--pass-rows", type=int, nargs="*", default=[64, Cpu.max_rows], help="to read the prompt in")
    parser.add_argument("--threads", type=int, default=Hardware.detect().usable)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()

    cpus = [core.cpus[0] for core in Hardware.detect().cores[: options.threads]]
    ceilings, backend = Ceilings(cpus), CpuBackend(len(cpus), cpus)
    precision = Precision(quantization=options.quantization)
    cases = [Case(f"{rows} rows", options.context, rows, rows, rows) for rows in options.rows]
    cases += [Case(f"prompt by {rows}", 0, options.prompt, 1, rows) for rows in options.pass_rows]
    for checkpoint in map(open_model, options.models):
        print(f"{checkpoint.name} on {cpu_name()}, {backend.isa}, {len(cpus)} threads; medians of {options.repeats}")
        print("                 pass ms  share  bound by   GB/s  G multiply-adds/s")
        pool = PagePool(max(case.start + case.rows for case in cases) // PAGE_SIZE + 1)
        runner = Runner(load_decoder(checkpoint, backend, precision), backend, pool)
        run_pass(runner, 0, options.context, 0, Cpu.max_rows)
        integers = checkpoint.is_quantized or options.quantization != "none"
        samples: dict[Case, list[tuple[float, ...]]] = {case: [] for case in cases}
        for case in cases * options.repeats:
            before = ceilings.bytes_per_s(), ceilings.multiplies_per_s(integers)
            began = time.perf_counter()
            run_pass(runner, *case[1:])
            pass_s = time.perf_counter() - began
            # A ceiling is the higher of its readings on either side of the pass.
            bandwidth, rate = map(max, before, (ceilings.bytes_per_s(), ceilings.multiplies_per_s(integers)))
            shares = [limit_s / pass_s for limit_s in limits_s(checkpoint, precision, case, bandwidth, rate)]
            samples[case].append((pass_s, bandwidth, rate, *shares))
        for case, own in samples.items():
            pass_s, bandwidth, rate, reading, multiplying = map(median, zip(*own, strict=True))
            print(
                f"{case.name:14} {1e3 * pass_s:9.1f} {max(reading, multiplying):6.0%}  "
                f"{'memory' if reading > multiplying else 'multiply':8} {bandwidth / 1e9:6.1f} {rate / 1e9:8.0f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
