"""Whole passes at the precisions and in the shapes that are timed, against the reference ops.

The stage `correctness` runs this with pytest, beside tests/cuda, whose whole passes are mostly in float32.
"""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
import torch

from benchmarks.gpu.comparison import RoundingBackend, logit_errors, tokens_needed
from benchmarks.gpu.engines import release_memory
from benchmarks.gpu.shapes import describe
from benchmarks.gpu.sizes import FULL, TINY
from saguaro.config import Settings
from saguaro.kv.pages import PAGE_SIZE
from saguaro.launch.capacity import make_pool
from saguaro.launch.models import open_target, target_model
from saguaro.machine.placement import Placement
from saguaro.ops.cuda.backend import CudaBackend
from saguaro.ops.cuda.graphs import BUCKETS
from saguaro.ops.reference import TorchBackend
from saguaro.runtime.runner import Runner
from tests import tiny
from tests.families.cases import USUAL, model_of

SIZE = TINY if os.environ["SAGUARO_TEST_DEVICE"] == "cpu" else FULL
# Of a row's error; see comparison.py.
TOLERANCE = {"float32": 0.002, "float16": 0.005, "bfloat16": 0.06}
# In 16 bits a tiny model's median error may be this many times what rounding alone gives it.
ROUNDING_FACTOR = 4
# The windows of the tiny families are shorter than this, so keys have left them.
FAMILY_CONTEXT = 24

Record = Callable[[str, object], None]


def family_cases() -> list[tuple[str, str, str]]:
    if SIZE.is_tiny:
        # Between them these have experts, sinks, windows, the convolution and the delta net.
        return [("gpt-oss", SIZE.dtype, "none"), ("lfm2", "float32", "none"), ("qwen3.5", SIZE.dtype, "int4")]
    precisions = [("float32", "none"), (SIZE.dtype, "none"), (SIZE.dtype, "int8"), (SIZE.dtype, "int4")]
    return [(family, *precision) for family in USUAL for precision in precisions]


def shape_cases() -> list[tuple[str, str]]:
    names = [name for pair in SIZE.pairs for name in pair]
    if torch.cuda.device_count() > 4:
        names += SIZE.largest_pair
    plain = [(name, "none") for name in dict.fromkeys(names)]
    return [(names[0], "int4"), (names[0], "int8"), *plain]


def rows_for_every_graph() -> list[int]:
    """For each graph, a pass that fills it and one with as much padding as it can have."""
    buckets = [bucket for bucket in BUCKETS if bucket <= SIZE.max_checked_rows]
    return sorted({*buckets, *(bucket + 1 for bucket in buckets[:-1])})


@pytest.fixture(autouse=True)
def leave_memory_to_other_workers() -> Iterator[None]:
    yield
    release_memory()


@pytest.mark.parametrize(("name", "quantization"), shape_cases())
def test_every_graph_of_a_timed_shape(name: str, quantization: str, tmp_path: Path, record_property: Record) -> None:
    # All layers have one shape, so two show as much as all. The stage `kernels` also checks the whole depth.
    folder = describe(name, tmp_path, SIZE.dtype, max_layers=2)
    row_counts = rows_for_every_graph()

    def runner(backend: str) -> Runner:
        settings = Settings(folder, load_format="dummy", quantization=quantization, backend=backend)
        model = target_model(settings, open_target(settings), SIZE.device, {})
        return model.runner(Placement(SIZE.device, 1), make_pool(tokens_needed(SIZE.context, row_counts), None))

    errors = logit_errors(runner("triton"), runner("torch"), SIZE.context, row_counts)
    worst = dict(zip(["prompt", *row_counts], (float(own.max()) for own in errors), strict=True))
    record_property("logit_error", max(worst.values()))
    wrong = {rows: round(error, 3) for rows, error in worst.items() if error > TOLERANCE[SIZE.dtype]}
    assert not wrong, f"the logits are off by these shares, by the rows in the pass: {wrong}"


@pytest.mark.parametrize(("family", "dtype", "quantization"), family_cases())
def test_a_family_with_trees_and_padding(
    family: str, dtype: str, quantization: str, tmp_path: Path, record_property: Record
) -> None:
    folder = tiny.save(model_of(family), tmp_path)
    context, row_counts = (3, [5, 1]) if SIZE.is_tiny else (FAMILY_CONTEXT, [1, 5, 8, 19, 3, 40, 2])
    pages = tokens_needed(context, row_counts) // PAGE_SIZE

    def errors_of(backend: TorchBackend) -> torch.Tensor:
        runners = (
            tiny.runner_for(folder, one, pages, dtype=dtype, quantization=quantization)
            for one in (backend, TorchBackend())
        )
        return torch.cat(logit_errors(*runners, context, row_counts))

    errors = errors_of(CudaBackend(SIZE.device, checks=False))
    if dtype == "float32":
        error, allowed = float(errors.max()), TOLERANCE[dtype]
    else:
        # Rounding throws single rows of these models far off, as when it gives them other experts.
        error = float(errors.median())
        allowed = ROUNDING_FACTOR * float(errors_of(RoundingBackend(dtype)).median())
    record_property("logit_error", error)
    record_property("allowed", allowed)
    assert errors.isfinite().all(), "some logits are not numbers"
    assert error < allowed, f"the logits are off by a share of {error:.4f}, and may be by {allowed:.4f}"
