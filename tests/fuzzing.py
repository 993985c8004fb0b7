"""Drives every fuzzer. The usual form tries a fixed number of inputs. SAGUARO_FUZZ_S=600 goes on for ten minutes.

Each input has a seed of its own, which a failure names. SAGUARO_FUZZ_SEED starts from that one.
"""

import itertools
import os
import random
import resource
import signal
import sys
import time
from collections import Counter
from contextlib import contextmanager

import psutil
import pytest

LONG_S = float(os.environ.get("SAGUARO_FUZZ_S", 0))
FIRST_SEED = int(os.environ.get("SAGUARO_FUZZ_SEED", 0))
# For one input. It is processor time, so a busy machine does not look like a hang.
MAX_CPU_S = 10
# Beyond what the process held at the start. No input is larger than a few megabytes.
MAX_BYTES = 512 << 20


def fuzzer(test):
    """Marks a test that calls `fuzz`. Its timeout ends an input that waits without using the processor."""
    # A warning from Python or numpy would reach the user's terminal.
    return pytest.mark.timeout(LONG_S + 300)(pytest.mark.filterwarnings("error")(test))


def fuzz(trial, count, max_bytes=MAX_BYTES):
    """Calls `trial` with one random generator after another. Returns how often it gave each result."""
    results, until = Counter(), time.monotonic() + LONG_S
    with bounded_memory(max_bytes):
        for seed in itertools.count(FIRST_SEED):
            if results.total() >= count and time.monotonic() >= until:
                break
            try:
                with bounded_time():
                    results[trial(random.Random(seed))] += 1
            except BaseException as error:
                error.add_note(f"To repeat this input: SAGUARO_FUZZ_SEED={seed}")
                raise
    print(f"\n{results.total()} inputs, with {len(results)} different results")
    return results


@contextmanager
def bounded_time():
    previous = signal.signal(signal.SIGPROF, lambda *_: pytest.fail(f"one input took more than {MAX_CPU_S} s"))
    signal.setitimer(signal.ITIMER_PROF, MAX_CPU_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)


@contextmanager
def bounded_memory(max_bytes=MAX_BYTES):
    """Past the bound, an allocation raises MemoryError. Only Linux enforces it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if sys.platform == "linux" and soft == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + max_bytes, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def with_bytes_changed(data, rng):
    """A few bytes are overwritten, put in or taken out."""
    at, count = rng.randrange(len(data)), rng.choice([1, 1, 2, 4, 8])
    new = rng.choice([rng.randbytes(count), b"\0" * count, b"\x7f" * count, b"\xff" * count])
    return data[:at] + rng.choice([new, new, new, b""]) + data[at + rng.choice([count, count, count, 0]) :]
