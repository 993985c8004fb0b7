"""The time from launch to the first token of a short prompt, and the peak memory of all processes.

python -m benchmarks.peers.startup -- MODEL --draft DRAFT --mode ssd
"""

import argparse
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from statistics import median
from typing import IO

import psutil

from benchmarks.peers.tune_llama_cpp import start
from saguaro import SamplingParams
from saguaro.chat.template import Chat

PROMPT = "Why is the sky blue?"


def peak_bytes(pid: int) -> int:
    with open(f"/proc/{pid}/status") as status:
        return 1024 * int(next(line for line in status if "VmHWM" in line).split()[1])


def first_byte_at(stream: IO[bytes]) -> float:
    stream.read(1)
    return time.perf_counter()


def ours(arguments: list[str], tokens: int) -> tuple[float, int]:
    """Seconds to the first text, and the sum of each process's own peak of resident memory. Linux only."""
    command = [sys.executable, "-m", "saguaro", "generate", *arguments, PROMPT, "--max-tokens", str(tokens)]
    began, peaks = time.perf_counter(), {}
    with (
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as run,
        ThreadPoolExecutor() as pool,
    ):
        assert run.stdout is not None
        first = pool.submit(first_byte_at, run.stdout)
        while run.poll() is None:
            with suppress(psutil.Error, OSError, StopIteration):
                for pid in (run.pid, *(child.pid for child in psutil.Process(run.pid).children())):
                    peaks[pid] = peak_bytes(pid)
            time.sleep(0.2)
    if run.returncode:
        raise SystemExit(f"this failed: {shlex.join(command)}")
    return first.result() - began, sum(peaks.values())


def theirs(command: str, tokens: int) -> tuple[float, int]:
    began = time.perf_counter()
    with ExitStack() as stack:
        peer = start(shlex.split(command), "llama.cpp", stack)
        ready_s = time.perf_counter() - began
        chat = Chat([{"role": "user", "content": PROMPT}])
        first_s = ready_s + peer.run([chat], SamplingParams(max_tokens=tokens)).stats[0].ttft_s
        return first_s, sum(peak_bytes(child.pid) for child in psutil.Process().children())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-cpp", help="a llama-server command to time in turn with ours")
    parser.add_argument("--tokens", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("arguments", nargs="+", help="of saguaro generate")
    options = parser.parse_args()
    runs = [
        (
            *ours(options.arguments, options.tokens),
            *(theirs(options.llama_cpp, options.tokens) if options.llama_cpp else (0, 0)),
        )
        for _ in range(options.repeats)
    ]
    first_s, peaks, their_s, their_peaks = zip(*runs, strict=True)
    print(f"first token after {median(first_s):.2f} s; peak memory {max(peaks) / 1e9:.2f} GB")
    if options.llama_cpp:
        print(f"llama.cpp: first token after {median(their_s):.2f} s; peak memory {max(their_peaks) / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
