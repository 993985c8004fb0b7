"""Times the main kernels one at a time, in the sizes of a model.

A product or an attention runs in a graph over many copies of its weights or its keys. So neither the cost of a launch
nor the device's cache decides its time.
"""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.gpu.results import Row
from benchmarks.gpu.shapes import SHAPES
from benchmarks.gpu.sizes import Size
from benchmarks.gpu.timing import seconds
from saguaro.kv.batch import Batch, Span
from saguaro.kv.pages import PAGE_SIZE
from saguaro.ops.backend import Draws, Filter, Forward
from saguaro.ops.cuda.backend import CudaBackend
from saguaro.ops.cuda.card import Card
from saguaro.ops.cuda.launcher import Features, Launcher
from saguaro.ops.cuda.matrices import CudaMatrix
from saguaro.ops.cuda.product import multiply
from saguaro.ops.cuda.tiles import Shape, Tiling
from saguaro.ops.cuda.tuner import tune
from saguaro.ops.quantize import quantize
from saguaro.ops.reference_mixers import kv_tensors
from saguaro.ops.rules import Attending, KvShape

ROW_COUNTS = (1, 16)
PROMPT_ROWS = 2048


class Timing(NamedTuple):
    labels: Row
    seconds: float  # of one call
    read_bytes: int  # the least that one call must read


def time_products(bits: int | None, name: str, size: Size) -> Iterator[Timing]:
    """Without `bits` the weights keep their 16."""
    for role, (outputs, inputs) in _matrices(name).items():
        weight = _random(size, outputs, inputs).cpu()
        yield from _time_product(role, quantize(weight, bits) if bits else weight, inputs, size)


def against_cublas(name: str, size: Size) -> Iterator[Row]:
    """The speed of each product over a prompt's rows, as a share of that of cuBLAS, which gives no equal bits."""
    device, rows = torch.device(size.device), size.context if size.is_tiny else PROMPT_ROWS
    launcher = Launcher(Features.of(device))
    for role, (outputs, inputs) in _matrices(name).items():
        x, weight = _random(size, rows, inputs), _random(size, outputs, inputs)
        matrix = CudaMatrix.of(weight, None, device)
        shape = Shape.of(matrix, x.dtype, None)
        tiling = Tiling({shape: matrix})
        if not size.is_tiny:
            tune(launcher, tiling, Card.of(device))
        tile = tiling.tile(shape, rows)
        ours = seconds(partial(multiply, launcher, x, matrix, None, tile), size.device, size.repeats)
        theirs = seconds(partial(torch.nn.functional.linear, x, weight), size.device, size.repeats)
        yield {"matrix": role, "prompt_tokens": rows, "tile": str(tile), "against_cublas": theirs / ours}


def _matrices(name: str) -> dict[str, tuple[int, int]]:
    shape = SHAPES[name]
    return {
        "qkv": (shape.qkv_width, shape.hidden),
        "attention output": (shape.hidden, shape.heads * shape.head_dim),
        "gate and up": (2 * shape.intermediate, shape.hidden),
        "down": (shape.hidden, shape.intermediate),
    }


def _time_product(role: str, weight: Any, inputs: int, size: Size) -> Iterator[Timing]:
    backend = CudaBackend(size.device)
    matrix = backend.matrix(weight)
    copies = [copy.deepcopy(matrix) for _ in range(_copies(matrix.nbytes, size))]
    table = backend.matrix(_random(size, max(ROW_COUNTS), inputs))
    ones = backend.vector(torch.ones(inputs))

    def forward(ops: Any) -> Any:
        # As in a model, the norm gives the activations the type of the product.
        x = ops.norm(ops.embed(table), ones, 1e-6)
        for one in copies:
            product = ops.linear(x, one)
            ops.tensor(product)  # a product that nothing reads would not run
        return ops.outputs(product)

    for rows, pass_s in _time_rows(backend, forward, 0, size):
        yield Timing({"matrix": role, "rows": rows}, pass_s / len(copies), matrix.nbytes)


def time_attention(name: str, size: Size) -> Iterator[Timing]:
    """With its rope and its write to the cache."""
    shape = SHAPES[name]
    backend = CudaBackend(size.device)
    kv_shape = KvShape(shape.kv_heads, shape.head_dim)
    kv_bytes = size.long_context * kv_shape.slot_bytes("float16")
    slots = size.long_context + max(ROW_COUNTS)
    caches = [
        kv_tensors(backend.kv_cache(kv_shape, slots, "float16"))[0].normal_() for _ in range(_copies(kv_bytes, size))
    ]
    table = backend.matrix(_random(size, max(ROW_COUNTS), shape.qkv_width))
    frequencies = backend.vector(0.9 ** torch.arange(shape.head_dim // 2))
    rule = Attending(shape.heads, shape.head_dim**-0.5)

    def forward(ops: Any) -> Any:
        qkv = ops.embed(table)
        angles = ops.rotary(frequencies, 1)
        for cache in caches:
            mixed = ops.attention(qkv, angles, cache, rule)
        return ops.outputs(mixed)

    for rows, pass_s in _time_rows(backend, forward, size.long_context, size):
        yield Timing({"context": size.long_context, "rows": rows}, pass_s / len(caches), kv_bytes)


def time_draws(name: str, size: Size) -> Iterator[Timing]:
    """Their times include the wait for the tokens."""
    backend = CudaBackend(size.device, checks=False)
    # Compiling a pass also captures the graphs that sample from logits of its width.
    table = backend.matrix(_random(size, 1, SHAPES[name].vocab))
    backend.compile(lambda ops: ops.embed(table))

    def draw(logits: torch.Tensor, rule: Filter | None) -> None:
        rows = len(logits)
        floors = backend.cutoffs(logits, [rule] * rows) if rule else np.full(rows, -np.inf)
        backend.draw(logits, Draws(np.ones(rows), floors, np.arange(rows, dtype=np.uint64)), 1)

    for rows in ROW_COUNTS:
        logits = 3 * torch.randn(rows, SHAPES[name].vocab, device=size.device)
        for label, rule in {"none": None, "top-k and top-p": Filter(1.0, 50, 0.95, 0.0)}.items():
            draw_s = seconds(partial(draw, logits, rule), size.device, size.repeats)
            yield Timing({"filter": label, "rows": rows}, draw_s, logits.nbytes)


def _time_rows(backend: CudaBackend, forward: Forward, context: int, size: Size) -> Iterator[tuple[int, float]]:
    run = backend.compile(forward)
    pages = list(range((context + max(ROW_COUNTS)) // PAGE_SIZE))
    for rows in ROW_COUNTS:
        batch = Batch.of([Span(list(range(rows)), context, pages, rows)], PAGE_SIZE)
        yield rows, seconds(partial(run, batch), size.device, size.repeats)


def _copies(own_bytes: int, size: Size) -> int:
    return max(1, size.streamed_bytes // own_bytes)


def _random(size: Size, rows: int, columns: int) -> torch.Tensor:
    return 0.02 * torch.randn(rows, columns, dtype=getattr(torch, size.dtype), device=size.device)


KERNELS: dict[str, Callable[[str, Size], Iterator[Timing]]] = {
    "16-bit product": partial(time_products, None),
    "int8 product": partial(time_products, 8),
    "int4 product": partial(time_products, 4),
    "attention": time_attention,
    "draw": time_draws,
}
