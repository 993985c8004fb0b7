"""Single passes against the device's copy bandwidth, and transformers for comparison."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any

import torch
import transformers

from saguaro.kv.batch import Span
from saguaro.launch.capacity import make_pool
from saguaro.launch.models import Model
from saguaro.machine.placement import Place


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


def time_passes(model: Model, bandwidth: float, context: int, repeats: int) -> Iterator[dict[str, Any]]:
    runner, shape = model.runner(Place(model.device, 1), make_pool(context + 8, None)), model.checkpoint.architecture
    pages, needs = list(range(runner.pool.pages)), model.footprint()
    runner.forward([Span([1] * context, 0, pages, 0)])
    # An embedding that is not also the head is not read.
    read = 1 - (not shape.tied) * shape.vocab * shape.hidden / shape.parameters
    limit_s = (read * model.precision.weight_bytes(model.checkpoint) + context * needs.kv_bytes_per_token) / bandwidth
    times = {
        rows: seconds(partial(runner.forward, [Span([1] * rows, context, pages, rows)]), model.device, repeats)
        for rows in (1, 8)
    }
    for rows, own_s in times.items():
        yield {
            "rows": rows,
            "ms": 1000 * own_s,
            "share_of_bandwidth": limit_s / own_s,
            "against_one_row": own_s / times[1],
        }


def transformers_tokens_per_s(folder: str, device: str, context: int, tokens: int) -> float:
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=config.dtype).eval()
        prompt = torch.ones(1, context, dtype=torch.long)

    def generate(count: int) -> None:
        model.generate(prompt, attention_mask=prompt, do_sample=False, min_new_tokens=count, max_new_tokens=count)

    first_s, whole_s = (seconds(partial(generate, count), device, 1) for count in (1, 1 + tokens))
    return tokens / (whole_s - first_s)
