"""The GPU tests, then passes and modes on random weights in real models' shapes. It prints JSON Lines.

Model time is real. Acceptance is not: it replays a pattern recorded from SmolLM2 (see replay.py).
"""

import argparse
import gc
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import torch

from benchmarks.gpu import passes, replay
from benchmarks.gpu.shapes import describe
from saguaro import SaguaroError, SamplingParams
from saguaro.bench.round_log import Recording
from saguaro.config import Settings
from saguaro.launch.assembly import assemble
from saguaro.launch.models import Shelf, open_draft, target_model


@dataclass(frozen=True)
class Size:
    device: str
    dtype: str
    pairs: tuple[tuple[str, str], ...]
    spread: tuple[str, str]  # the pair for several GPUs
    context: int
    tokens: int
    lookahead: int
    budget: int
    repeats: int
    concurrencies: tuple[int, ...]


_PAIRS = (("Llama-3.1-8B", "Llama-3.2-1B"), ("Qwen3-32B", "Qwen3-0.6B"))
FULL = Size("cuda:0", "bfloat16", _PAIRS, ("Llama-3.1-70B", "Llama-3.2-1B"), 128, 192, 5, 18, 20, (1, 4, 16, 64))
TINY = Size("cpu", "float16", (("tiny", "tiny"),), ("tiny", "tiny"), 2, 8, 2, 2, 1, (2,))


def report(**row: Any) -> None:
    print(json.dumps({key: round(x, 3) if isinstance(x, float) else x for key, x in row.items()}), flush=True)


def release() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def settings_for(pair: tuple[str, str], size: Size, root: Path, sequences: int) -> Settings:
    return Settings(
        *(describe(name, root, size.dtype) for name in pair),
        load_format="dummy",
        device=size.device,
        draft_device=size.device,
        draft_quantization="none",
        lookahead=size.lookahead,
        cache_budget=size.budget,
        max_num_seqs=sequences,
        kv_cache_tokens=sequences * (size.context + size.tokens + 32),
        gpu_memory_utilization=0.97,
        enable_prefix_caching=False,
    )


def decode(settings: Settings, size: Size, batches: tuple[int, ...], shelf: Shelf) -> None:
    os.environ[replay.SETTINGS_VARIABLE] = msgspec.json.encode(settings).decode()
    with assemble(replace(settings, draft="benchmarks.gpu.replay:ReplayDrafter"), shelf) as parts:
        parts.engine.verifier.coupling = replay.Replay()
        parts.engine.observers.append(recording := Recording())
        for batch in batches:
            for count, tokens in ((1, 2), (max(2, batch), size.tokens)):  # the first warms up
                recording.rounds.clear()
                params = [SamplingParams(temperature=0, seed=seed, max_tokens=tokens) for seed in range(count)]
                requests = parts.intake.requests([[1] * size.context] * count, params)
                for start in range(0, count, batch):
                    list(parts.driver.finished(requests[start : start + batch]))
            full = recording.at_batch(max(len(round.sequences) for round in recording.rounds))
            outcomes = [one for round in full.rounds for one in round.sequences]
            report(
                model=Path(settings.model).name,
                mode=settings.mode,
                ranks=settings.tensor_parallel_size,
                on=str(parts.layout),
                concurrency=batch,
                tokens_per_second=full.tokens_per_second,
                tokens_per_round=sum(one.accepted + 1 for one in outcomes) / len(outcomes),
                hit_rate=sum(one.hit is True for one in outcomes) / len(outcomes),
            )


def one_device(settings: Settings, size: Size, bandwidth: float) -> None:
    shelf: Shelf = {}
    for folder in (str(settings.draft), settings.model):
        model = target_model(settings, open_draft(settings, folder), size.device, shelf)
        for row in passes.time_passes(model, bandwidth, size.context, size.repeats):
            report(model=Path(folder).name, **row)
    for mode in ("ar", "sd", "ssd"):
        release()
        decode(replace(settings, mode=mode), size, (1,), shelf)
    shelf.clear()
    release()
    speed = passes.transformers_tokens_per_s(settings.model, size.device, size.context, min(32, size.tokens))
    report(model=Path(settings.model).name, mode="transformers", ranks=1, tokens_per_second=speed)


def several_devices(size: Size, root: Path, count: int) -> None:
    """The paper's comparison, then sd on more GPUs. Five ranks do not divide the heads, so that takes eight."""
    ranks = 4 if count > 4 else 2
    settings = settings_for(size.spread if count > 4 else size.pairs[-1], size, root, max(size.concurrencies))
    spare = size.device if size.device == "cpu" else f"cuda:{min(ranks, count - 1)}"
    recipes = [
        ("sd", ranks, size.device),
        ("ssd", ranks, spare),
        *[("sd", 2 * ranks, size.device)] * (count >= 2 * ranks),
    ]
    for mode, own, device in recipes:
        release()
        decode(
            replace(settings, mode=mode, tensor_parallel_size=own, draft_device=device), size, size.concurrencies, {}
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--tiny", action="store_true", help="check the benchmark itself on a CPU; its times mean nothing"
    )
    parser.add_argument("--skip-tests", action="store_true")
    options = parser.parse_args()
    size, count, failed = (TINY, 3, 0) if options.tiny else (FULL, torch.cuda.device_count(), 0)
    if options.tiny:
        os.environ["TRITON_INTERPRET"] = "1"
    elif not count:
        raise SystemExit("torch sees no CUDA GPU; --tiny runs without one")
    elif not options.skip_tests:
        environment = os.environ | {"SAGUARO_TEST_DEVICE": size.device}
        failed = subprocess.run(
            [sys.executable, "-m", "pytest", "-q", "tests/cuda"], env=environment, stdout=2
        ).returncode

    bandwidth = passes.copy_bytes_per_s(size.device)
    name = "a CPU, under Triton's interpreter" if options.tiny else torch.cuda.get_device_name()
    report(device=name, copy_gb_per_s=bandwidth / 1e9, weights="random", acceptance="replayed from SmolLM2")
    with tempfile.TemporaryDirectory() as root:
        for pair in size.pairs:
            try:
                one_device(replace(settings_for(pair, size, Path(root), 1), backend="triton"), size, bandwidth)
            except (SaguaroError, torch.OutOfMemoryError) as error:
                report(model=pair[0], skipped=str(error))
            release()
        if count > 1:
            several_devices(size, Path(root), count)
    sys.exit(failed)


if __name__ == "__main__":
    main()
