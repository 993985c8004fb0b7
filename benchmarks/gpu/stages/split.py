"""Models that are larger than a card of 12 GB, split between it and the CPU. The card's memory is capped to that."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from benchmarks.gpu.engines import settings_for, time_decoding
from benchmarks.gpu.results import Results
from benchmarks.gpu.sizes import Size
from saguaro.cli.plan_layouts import described_options
from saguaro.config import Settings
from saguaro.launch.models import ModelCache, open_target
from saguaro.machine.hardware import Hardware
from saguaro.models.split import Split
from saguaro.policy.cards import CARDS, Host

CARD = CARDS["rtx4070"]
# As many as a desktop has.
_MAX_THREADS = 8


def run(size: Size, root: Path, results: Results) -> None:
    if not size.is_tiny:
        total_bytes = torch.cuda.get_device_properties(size.device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1, CARD.memory_gb * 2**30 / total_bytes), size.device)
    threads = min(_MAX_THREADS, Hardware.detect().usable)
    for pair in size.split_pairs:
        settings = replace(settings_for(pair, size, root), quantization="int4", threads=threads)
        layers = len(open_target(settings).architecture.layers)
        for draft_device, split, modes in _layouts(settings, size, threads):
            own = replace(settings, n_gpu_layers=layers - split.host_layers, n_cpu_moe=split.host_experts)
            own = replace(own, draft_device=draft_device, draft_quantization=None)
            model_cache: ModelCache = {}
            for mode in modes:
                rows = partial(
                    time_decoding, replace(own, mode=mode), replace(size, tokens=size.cpu_tokens), model_cache
                )
                results.record(rows, model=pair[0], mode=mode, card_gb=CARD.memory_gb, draft_on=draft_device)


def _layouts(settings: Settings, size: Size, threads: int) -> list[tuple[str, Split, list[str]]]:
    """Those of `saguaro plan` that have a draft. The tiny model fits any card, so its one layer is put on the CPU."""
    if size.is_tiny:
        return [(size.device, Split(1), ["ar", "sd", "ssd"])]
    usual = Settings(settings.model, settings.draft, quantization=settings.quantization)
    _, *options = described_options(usual, CARD, Host(threads))
    return [(option.devices.draft, option.fit.split, list(option.speeds)) for option in options]
