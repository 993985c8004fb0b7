"""Whole passes and the main kernels, each against the time that its bytes take at the device's copy bandwidth."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from benchmarks.gpu import single_kernels
from benchmarks.gpu.comparison import ReferenceOnCudaWeights, logit_errors, tokens_needed
from benchmarks.gpu.engines import release_memory, settings_for
from benchmarks.gpu.results import Results, Row, skipped
from benchmarks.gpu.sizes import Size
from benchmarks.gpu.timing import copy_bytes_per_s, seconds
from saguaro.kv.batch import Span
from saguaro.launch.capacity import make_pool
from saguaro.launch.models import Model, open_target, target_model
from saguaro.machine.device import device_of
from saguaro.machine.placement import Placement
from saguaro.runtime.runner import Runner

ROW_COUNTS = (1, 8, 16)
# Rounding grows through dozens of random layers, so this only tells logits that are near from those that are wrong.
_MAX_LOGIT_ERROR = 0.5


def run(size: Size, root: Path, results: Results) -> None:
    bandwidth = copy_bytes_per_s(size.device)
    results.write(copy_gb_per_s=bandwidth / 1e9)
    names = list(dict.fromkeys(name for pair in size.pairs for name in pair))

    def record_passes(name: str) -> None:
        release_memory()
        results.record(partial(time_passes, name, size, root, bandwidth), model=name, weights="random")

    # The first target is the one that the aims are stated for, so it goes first in case the time runs out.
    record_passes(names[0])
    for kernel, time_kernel in single_kernels.KERNELS.items():
        release_memory()
        timings = time_kernel(names[0], size)
        results.record(partial(_against_limit, timings, bandwidth), model=names[0], kernel=kernel)
    results.record(partial(single_kernels.against_cublas, names[0], size), model=names[0])
    for name in names[1:]:
        record_passes(name)


def _against_limit(timings: Iterator[single_kernels.Timing], bandwidth: float) -> Iterator[Row]:
    for timing in timings:
        share = timing.read_bytes / bandwidth / timing.seconds
        yield timing.labels | {"us": 1e6 * timing.seconds, "share_of_bandwidth": share}


def time_passes(name: str, size: Size, root: Path, bandwidth: float) -> Iterator[Row]:
    settings = settings_for((name, name), size, root)
    model = target_model(settings, open_target(settings), size.device, {})
    if model.footprint().weight_bytes > device_of(size.device).free_bytes(settings.gpu_memory_utilization):
        yield skipped("its weights do not fit the device's free memory")
        return
    place = Placement(size.device, 1)
    kv_tokens = tokens_needed(size.context, ROW_COUNTS)
    runner = model.runner(place, make_pool(kv_tokens, None))

    # The reference ops run on the same weights, since the device may have no room for a second copy.
    decoder, _ = model.loaded(place)
    reference = Runner(decoder, ReferenceOnCudaWeights(size.device), make_pool(kv_tokens, None))
    error = float(torch.cat(logit_errors(runner, reference, size.context, ROW_COUNTS)).max())
    if error > _MAX_LOGIT_ERROR:
        yield {"status": "failed", "logit_error": error, "reason": "the logits are not those of the reference ops"}

    pages = list(range(runner.pool.pages))
    prompt = Span([1] * size.context, 0, pages, 1)
    prompt_s = seconds(partial(runner.forward, [prompt]), size.device, size.repeats)
    yield {"prompt_tokens": size.context, "ms": 1000 * prompt_s}
    limit_s = _bytes_of_a_pass(model, size.context) / bandwidth
    times = {}
    for rows in ROW_COUNTS:
        span = Span(list(range(rows)), size.context, pages, rows)
        times[rows] = seconds(partial(runner.forward, [span]), size.device, size.repeats)
        yield {
            "rows": rows,
            "ms": 1000 * times[rows],
            "share_of_bandwidth": limit_s / times[rows],
            "against_one_row": times[rows] / times[1],
            "logit_error": error,
        }


def _bytes_of_a_pass(model: Model, context: int) -> float:
    shape = model.checkpoint.architecture
    # An embedding that is not also the head is not read.
    unread = 0 if shape.tied else shape.vocab * shape.hidden
    weight_bytes = (1 - unread / shape.parameters) * model.precision.weight_bytes(model.checkpoint)
    return weight_bytes + context * model.footprint().kv_bytes_per_token
