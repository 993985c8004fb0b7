"""The speed of one sequence in each mode, greedy and sampled, plain and quantised, beside other engines."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.gpu.baselines import time_transformers, time_vllm
from benchmarks.gpu.engines import MODES, SAMPLINGS, release_memory, settings_for, time_decoding
from benchmarks.gpu.results import Results, Row, skipped
from benchmarks.gpu.sizes import Size
from saguaro.config import Settings
from saguaro.errors import CapacityError
from saguaro.launch.assembly import assemble
from saguaro.launch.models import ModelCache


def run(size: Size, root: Path, results: Results) -> None:
    """The parts that matter most go first, in case the time runs out."""
    first, *others = (settings_for(pair, size, root) for pair in size.pairs)

    def record_baseline(engine: str) -> None:
        release_memory()
        time_engine = {"transformers": time_transformers, "vllm": time_vllm}[engine]
        results.record(partial(time_engine, first.model, size), model=size.pairs[0][0], engine=engine, weights="random")

    _record_modes(first, (*MODES, "auto"), tuple(SAMPLINGS), size, results)
    record_baseline("transformers")
    for quantization in ("int4", "int8"):
        _record_modes(replace(first, quantization=quantization), MODES, ("greedy",), size, results)
    record_baseline("vllm")
    for settings in others:
        _record_modes(settings, MODES, ("greedy",), size, results)


def _record_modes(
    settings: Settings, modes: Sequence[str], samplings: Sequence[str], size: Size, results: Results
) -> None:
    # The modes share one copy of the target's weights.
    model_cache: ModelCache = {}
    for mode in modes:
        results.record(
            partial(_time_mode, replace(settings, mode=mode), size, model_cache, samplings),
            model=Path(settings.model).name,
            engine="saguaro",
            mode=mode,
            quantization=settings.quantization or "none",
        )


def _time_mode(settings: Settings, size: Size, model_cache: ModelCache, samplings: Sequence[str]) -> Iterator[Row]:
    try:
        if settings.mode == "auto":
            yield from _time_auto(settings, size, model_cache, samplings)
        else:
            yield from time_decoding(settings, size, model_cache, samplings)
    except CapacityError as error:
        yield skipped(str(error))


def _time_auto(settings: Settings, size: Size, model_cache: ModelCache, samplings: Sequence[str]) -> Iterator[Row]:
    """`auto` cannot probe the drafter that replays. So it chooses with the plain draft, and its choice is timed.

    The engine then sizes its trees and its budget from what it measures, as it does for a user.
    """
    free = replace(settings, lookahead=None, cache_budget=None)
    chosen = _chosen_mode(free, model_cache)
    for row in time_decoding(replace(free, mode=chosen), size, model_cache, samplings):
        yield {"chosen": chosen} | row


def _chosen_mode(settings: Settings, model_cache: ModelCache) -> str:
    release_memory()
    with assemble(settings, model_cache) as parts:
        return parts.layout.mode
