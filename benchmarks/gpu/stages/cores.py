"""The CPU back end in each mode, on 2 to 16 of the host's cores."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.gpu.engines import MODES, settings_for, time_decoding
from benchmarks.gpu.results import Results, skipped
from benchmarks.gpu.sizes import Size
from saguaro.config import Settings
from saguaro.launch.models import ModelCache
from saguaro.machine.hardware import Hardware

_CORE_COUNTS = (16, 8, 4, 2)
# Reading a prompt takes seconds on two cores, and is not what is timed.
_MAX_CONTEXT = 16


def core_counts(usable: int) -> list[int]:
    """The largest first, since they take the least time and tell the most."""
    return sorted({min(count, usable) for count in _CORE_COUNTS} - {1}, reverse=True)


def run(size: Size, root: Path, results: Results) -> None:
    counts = core_counts(Hardware.detect().usable)
    if not counts:
        results.write(**skipped("this host has one core"))
    on_cpu = replace(size, device="cpu", context=min(size.context, _MAX_CONTEXT), tokens=size.cpu_tokens)
    # The kernels, the draft's precision and the budget are those that a user gets.
    settings = replace(
        settings_for(size.cpu_pair, on_cpu, root), backend="auto", draft_quantization=None, cache_budget=None
    )
    model_cache: ModelCache = {}
    for cores in counts:
        for mode in MODES:
            rows = partial(time_decoding, _on_cores(settings, mode, cores), on_cpu, model_cache)
            results.record(rows, model=size.cpu_pair[0], mode=mode, cores=cores)


def _on_cores(settings: Settings, mode: str, cores: int) -> Settings:
    if mode != "ssd":
        return replace(settings, mode=mode, threads=cores)
    # The engine's own split, where it has not measured.
    draft_cores = max(1, cores // 4)
    return replace(settings, mode=mode, threads=cores - draft_cores, draft_threads=draft_cores)
