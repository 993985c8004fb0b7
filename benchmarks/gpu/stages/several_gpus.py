"""The paper's comparison: ssd with the draft on a GPU of its own, against sd on as many GPUs or more."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from benchmarks.gpu.engines import settings_for, time_decoding
from benchmarks.gpu.results import Results, skipped
from benchmarks.gpu.sizes import Size


def run(size: Size, root: Path, results: Results) -> None:
    # The tiny run has processes on the CPU stand for two ranks and a draft.
    gpus = 3 if size.is_tiny else torch.cuda.device_count()
    if gpus < 2:
        results.write(**skipped("this host has one GPU"))
        return
    pair, ranks = (size.largest_pair, 4) if gpus > 4 else (size.pairs[-1], 2)
    settings = settings_for(pair, size, root, max(size.concurrencies))
    if size.is_tiny:
        # Ranks on a CPU take the native kernels.
        settings = replace(settings, backend="auto")
    spare = size.device if size.is_tiny else f"cuda:{min(ranks, gpus - 1)}"
    configs = [("sd", ranks, size.device), ("ssd", ranks, spare)]
    # Five ranks do not divide the heads, so sd on more GPUs takes eight.
    if gpus >= 2 * ranks:
        configs.append(("sd", 2 * ranks, size.device))
    for mode, own_ranks, draft_device in configs:
        own = replace(settings, mode=mode, tensor_parallel_size=own_ranks, draft_device=draft_device)
        rows = partial(time_decoding, own, size, {}, concurrencies=size.concurrencies)
        results.record(rows, model=pair[0], mode=mode, ranks=own_ranks)
