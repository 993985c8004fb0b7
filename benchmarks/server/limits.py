"""Sends each field of each route at its limit and at a tenth of it, beside a bystander's stream.

The server has a cap on its memory, and a model so small that its passes cost next to nothing. Its requests ask for one
token. Each case reports the CPU time and the rise in peak memory of the server's own process, the wait for the answer,
and the bystander's longest gap. The first and the third leave out the model's passes. It needs Linux.

    python -m benchmarks.server.limits [--only WORDS]
"""

import argparse
import ctypes
import json
import re
import resource
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil

from benchmarks.server.limit_cases import CASES, CONTEXT, Case, write_model
from benchmarks.server.serving import running_server

MEMORY_CAP_BYTES = 2 << 30
MAX_GROWTH = 15
LONGEST_GAP_S = 1.0
LONGEST_WAIT_S = 5.0
# Below these, a cost is lost in the noise of the clock and the allocator.
MIN_CPU_S = 0.01
MIN_MEGABYTES = 8.0
# The first grammar makes the server index its vocabulary.
_WARM_UP = b'{"messages": [{"role": "user", "content": "a"}], "guided_regex": "a", "max_tokens": 1}'


class Sent(NamedTuple):
    status: int
    cpu_s: float
    wait_s: float
    peak_kb: int


class Cost(NamedTuple):
    status: int
    cpu_s: float
    megabytes: float
    wait_s: float
    gap_s: float


class Bystander(threading.Thread):
    """Reads one long stream after another, and keeps the longest wait for a piece."""

    def __init__(self, url: str) -> None:
        super().__init__(daemon=True)
        self._url = url
        self._heard_at = time.perf_counter()
        self._longest_s = 0.0
        self.is_wanted = True

    def run(self) -> None:
        body = {"prompt": "a", "max_tokens": 2000, "ignore_eos": True, "stream": True}
        with httpx.Client(timeout=600, trust_env=False) as client:
            while self.is_wanted:
                with client.stream("POST", f"{self._url}/v1/completions", json=body) as response:
                    for _ in response.iter_raw():
                        now = time.perf_counter()
                        self._longest_s = max(self._longest_s, now - self._heard_at)
                        self._heard_at = now
                        if not self.is_wanted:
                            return

    def take_longest_gap(self) -> float:
        longest_s, self._longest_s = max(self._longest_s, time.perf_counter() - self._heard_at), 0.0
        return longest_s


def kilobytes(server: psutil.Process, field: str) -> int:
    return int(Path(f"/proc/{server.pid}/status").read_text().partition(f"{field}:")[2].split()[0])


def cpu_s(server: psutil.Process) -> float:
    """From the process's own clock, since the counts in /proc move in steps of 10 ms."""
    clock = ctypes.c_int()
    ctypes.CDLL(None).clock_getcpuclockid(server.pid, ctypes.byref(clock))
    return time.clock_gettime(clock.value)


def send(url: str, path: str, content: bytes) -> int:
    with httpx.stream("POST", url + path, content=content, timeout=600, trust_env=False) as response:
        for _ in response.iter_raw():
            pass
    return response.status_code


def passes_s(url: str) -> float:
    text = httpx.get(f"{url}/metrics", trust_env=False).text
    return float(re.findall(r"^saguaro:pass_seconds_total\S* (\S+)", text, re.MULTILINE)[0])


def encoded(case: Case, size: int, repeat: int) -> bytes:
    return json.dumps(case.body(size, repeat), separators=(",", ":")).encode()


def alone(url: str, server: psutil.Process, path: str, content: bytes) -> Sent:
    """With the server otherwise idle."""
    Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # starts the peak anew
    passes_before_s = passes_s(url)
    cpu_before_s, start_s = cpu_s(server), time.perf_counter()
    status = send(url, path, content)
    wait_s = time.perf_counter() - start_s
    in_passes_s = passes_s(url) - passes_before_s
    own_s = max(0.0, cpu_s(server) - cpu_before_s - in_passes_s)
    return Sent(status, own_s, max(0.0, wait_s - in_passes_s), kilobytes(server, "VmHWM"))


def longest_gap_s(url: str, path: str, content: bytes) -> float:
    bystander = Bystander(url)
    bystander.start()
    time.sleep(0.1)
    bystander.take_longest_gap()
    send(url, path, content)
    gap_s = bystander.take_longest_gap()
    bystander.is_wanted = False
    bystander.join()
    return gap_s


def measure(folder: str, case: Case, repeats: int) -> list[Cost]:
    """The costs of a tenth and of the limit. The two take turns, since the machine's speed drifts.

    Memory that has been freed hides what a later request takes, so the server is new and the first turn counts.
    """
    flags = ["--threads", "1", "--max-model-len", str(CONTEXT), "--kv-cache-tokens", str(16 * CONTEXT)]
    sizes = (case.limit // 10, case.limit)
    with running_server([folder, *flags]) as (url, server):
        resource.prlimit(server.pid, resource.RLIMIT_DATA, (MEMORY_CAP_BYTES, MEMORY_CAP_BYTES))
        send(url, "/v1/chat/completions", _WARM_UP)
        idle_kb = kilobytes(server, "VmRSS")
        runs: dict[int, list[Sent]] = {size: [] for size in sizes}
        for repeat in range(repeats):
            for size in sizes:
                runs[size].append(alone(url, server, case.path, encoded(case, size, repeat)))
        return [
            Cost(
                status=sent[0].status,
                cpu_s=statistics.median(one.cpu_s for one in sent),
                megabytes=(sent[0].peak_kb - idle_kb) / 1e3,
                wait_s=max(one.wait_s for one in sent),
                gap_s=longest_gap_s(url, case.path, encoded(case, size, repeats)),
            )
            for size, sent in runs.items()
        ]


def report(case: Case, tenth: Cost, full: Cost) -> bool:
    """Prints the case's line, and returns whether it is over a bar."""
    time_growth = full.cpu_s / max(tenth.cpu_s, MIN_CPU_S)
    memory_growth = full.megabytes / max(tenth.megabytes, MIN_MEGABYTES)
    gap_s = max(tenth.gap_s, full.gap_s)
    wait_s = max(tenth.wait_s, full.wait_s)
    is_slow = gap_s >= LONGEST_GAP_S or wait_s >= LONGEST_WAIT_S
    is_bad = is_slow or max(time_growth, memory_growth) > MAX_GROWTH or max(tenth.status, full.status) >= 500
    mark = "  !" if is_bad else ""
    print(
        f"{case.path:28}{case.field:32} {tenth.status} {full.status}"
        f"{tenth.cpu_s:13.2f}{full.cpu_s:7.2f}{time_growth:8.1f}"
        f"{tenth.megabytes:12.0f}{full.megabytes:7.0f}{memory_growth:8.1f}{wait_s:8.2f}{gap_s:8.2f}{mark}",
        flush=True,
    )
    return is_bad


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="the cases whose route or field has such a text")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    cases = [case for case in CASES if any(word in f"{case.path} {case.field}" for word in options.only)]
    failures = 0
    print(f"{'':60} status  CPU s: tenth  limit  growth   MB: tenth  limit  growth  wait s   gap s")
    for vocab in sorted({case.vocab for case in cases}):
        with tempfile.TemporaryDirectory() as folder:
            write_model(Path(folder), vocab)
            for case in cases:
                if case.vocab == vocab:
                    failures += report(case, *measure(folder, case, options.repeats))
    sys.exit(f"{failures} cases are over a bar" if failures else 0)


if __name__ == "__main__":
    main()
