"""Engines on random weights with replayed acceptance, and their speed of decoding."""

import gc
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec
import torch

from benchmarks.gpu import replay
from benchmarks.gpu.results import Row
from benchmarks.gpu.shapes import describe
from benchmarks.gpu.sizes import Pair, Size
from saguaro import SamplingParams
from saguaro.bench.round_log import Recording
from saguaro.config import Settings
from saguaro.launch.assembly import Assembly, assemble
from saguaro.launch.models import ModelCache
from saguaro.machine import placement
from saguaro.machine.hardware import Hardware

MODES = ("ar", "sd", "ssd")
SAMPLINGS: Mapping[str, Mapping[str, Any]] = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 0.8, "top_k": 50, "top_p": 0.95, "repetition_penalty": 1.1},
}
# Every row that depends on the two says so.
REPLAYED = {"weights": "random", "acceptance": "replayed from SmolLM2"}


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def settings_for(pair: Pair, size: Size, root: Path, sequences: int = 1) -> Settings:
    return Settings(
        model=describe(pair[0], root, size.dtype),
        draft=describe(pair[1], root, size.dtype),
        load_format="dummy",
        backend="triton",
        device=size.device,
        draft_device=size.device,
        draft_quantization="none",
        lookahead=size.lookahead,
        cache_budget=size.budget,
        max_num_seqs=sequences,
        kv_cache_tokens=sequences * (size.context + size.tokens + 64),
        gpu_memory_utilization=0.97,
        enable_prefix_caching=False,
    )


@contextmanager
def replaying(settings: Settings, model_cache: ModelCache) -> Iterator[Assembly]:
    """An engine in the mode that the settings name. Both models run in full, but accept as the pattern says."""
    release_memory()
    arrange = placement.side_by_side if settings.mode == "ssd" else placement.taking_turns
    layout = arrange(settings, Hardware.detect(), placement.Devices(str(settings.device), str(settings.draft_device)))
    os.environ[replay.SETTINGS_VARIABLE] = msgspec.json.encode(settings).decode()
    os.environ[replay.PLACE_VARIABLE] = msgspec.json.encode(layout.draft).decode()
    with assemble(replace(settings, draft=replay.drafter_for(settings, layout.draft)), model_cache) as parts:
        parts.engine.verifier.coupling = replay.Replay(parts.engine.verifier.runner.vocab)
        yield parts


def time_decoding(
    settings: Settings,
    size: Size,
    model_cache: ModelCache,
    samplings: Sequence[str] = ("greedy",),
    concurrencies: Sequence[int] = (1,),
) -> Iterator[Row]:
    with replaying(settings, model_cache) as parts:
        recording = Recording()
        parts.engine.observers.append(recording)
        for sampling in samplings:
            for concurrency in concurrencies:
                # The first turn compiles whatever kernels the start did not.
                _generate(parts, size.context, sampling, tokens=size.lookahead + 2, count=1, concurrency=1)
                recording.rounds.clear()
                _generate(parts, size.context, sampling, size.tokens, max(2, concurrency), concurrency)
                speed = _speed(recording, settings.mode)
                yield {"sampling": sampling, "concurrency": concurrency, "on": str(parts.layout), **speed, **REPLAYED}


def _generate(parts: Assembly, context: int, sampling: str, tokens: int, count: int, concurrency: int) -> None:
    # The seed decides where in the pattern a sequence starts.
    params = [SamplingParams(seed=seed, max_tokens=tokens, **SAMPLINGS[sampling]) for seed in range(count)]
    requests = parts.input_processor.requests([[1] * context] * count, params)
    for start in range(0, count, concurrency):
        list(parts.driver.finished(requests[start : start + concurrency]))


def _speed(recording: Recording, mode: str) -> Row:
    """Of the rounds with the most sequences. Reading the prompts does not count."""
    full = recording.at_batch(max(len(round.sequences) for round in recording.rounds))
    return {"tokens_per_second": full.tokens_per_second, **acceptance(recording, mode)}


def acceptance(recording: Recording, mode: str) -> Row:
    # An engine goes on without a speculator that has died, and its speed would pass for that of the mode.
    if mode != "ar" and not recording.has_drafts:
        raise RuntimeError("nothing was drafted, so the speculator has failed; see the log")
    outcomes = [one for round in recording.rounds for one in round.sequences]
    return {
        "tokens_per_round": fmean(one.accepted + 1 for one in outcomes),
        "hit_rate": fmean(one.hit is True for one in outcomes),
    }
