"""Wall-clock times of work on a device, and the bandwidth that they are held against."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch


def seconds(work: Callable[[], object], device: str, repeats: int) -> float:
    """The median, after a first turn that does not count."""
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        work()
        if device != "cpu":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return median(times[1:])


def copy_bytes_per_s(device: str) -> float:
    """Those read and those written."""
    source, copy = torch.ones(2, 1 << (24 if device == "cpu" else 31), dtype=torch.uint8, device=device)
    return 2 * len(source) / seconds(partial(copy.copy_, source), device, 9)
