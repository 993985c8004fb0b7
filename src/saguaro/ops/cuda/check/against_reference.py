"""Compares the kernels with the reference ops, one op at a time.

Both get the same random inputs, so no error builds up from layer to layer, and a wrong op can be named.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from saguaro.kv.batch import TOKEN, Batch
from saguaro.ops.backend import Draws, Filter
from saguaro.ops.cuda.check.sandbox import Call, Sandbox, Width, random_like
from saguaro.ops.cuda.draw import as_ranking
from saguaro.ops.cuda.graphs import uploaded
from saguaro.ops.cuda.launcher import Features
from saguaro.ops.cuda.sampling import Sampling
from saguaro.ops.cuda.values import Value
from saguaro.ops.reference import TorchBackend, TorchOps, embedded
from saguaro.ops.reference_mixers import Int8Cache, Memory
from saguaro.ops.transfers import download

# Of the largest error, as a share of the largest number. Rounding to bfloat16 gives under a hundredth.
TOLERANCE = 0.05
# The other ops are plain torch on both sides.
_OPS_WITH_KERNELS = frozenset(
    {"embed", "rotary", "norm", "linear", "activate", "gate", "experts", "attention", "store", "convolve", "delta_net"}
)
# The channels of a matrix that are widened to float32 at a time.
_CHANNELS = 4096


class ReferenceOps(TorchOps):
    """The reference ops over weights as a GPU holds them."""

    def embed(self, table: Any, first: int = 0) -> Tensor:
        return embedded(table.channels, table.outputs, self._rows[:, TOKEN] - first)

    def linear(self, x: Tensor, matrix: Any) -> Tensor:
        x = matrix.in_stored_order(x)
        parts = torch.arange(matrix.outputs, device=x.device).split(_CHANNELS)
        product = torch.cat([x @ matrix.channels(part).T for part in parts], 1)
        return product if matrix.arrays.bias is None else product + matrix.arrays.bias


def op_errors(sandbox: Sandbox, batch: Batch) -> dict[str, float]:
    """The worst error of each op that the sandbox has recorded."""
    errors: dict[str, float] = {}
    for call in sandbox.calls.values():
        if call.op in _OPS_WITH_KERNELS:
            errors[call.op] = max(errors.get(call.op, 0.0), _call_error(sandbox, batch, call))
    return errors


def _call_error(sandbox: Sandbox, batch: Batch, call: Call) -> float:
    device = sandbox.model.device
    ours, theirs = (_arguments(sandbox, call, len(batch.rows)) for _ in range(2))
    values = [Value(own) if isinstance(kept, Width) else own for kept, own in zip(call.arguments, ours, strict=True)]
    nothing = torch.zeros(1, device=device)

    def forward(ops: Any) -> Value:
        return getattr(ops, call.op)(*values) or Value(nothing)

    actual = replace(sandbox.model, forward=forward).run(Features(), uploaded(batch, device)).logits
    expected = getattr(ReferenceOps(batch, device), call.op)(*theirs)
    pairs = [(actual, nothing if expected is None else expected)]
    for kept, own, their in zip(call.arguments, ours, theirs, strict=True):
        if _is_cache(kept):
            pairs += zip(own, their, strict=True)
    return max(_error(*pair) for pair in pairs)


def _arguments(sandbox: Sandbox, call: Call, rows: int) -> list[Any]:
    float32 = torch.empty(0, device=sandbox.model.device)
    arguments: list[Any] = []
    for place, kept in enumerate(call.arguments):
        if isinstance(kept, Width):
            arguments.append(random_like(float32, (rows, kept.columns), seed=place + 1))
        else:
            arguments.append(sandbox.random_cache(kept) if _is_cache(kept) else kept)
    return arguments


def _is_cache(argument: object) -> bool:
    return isinstance(argument, Memory | Int8Cache) or (isinstance(argument, Tensor) and argument.dim() > 2)


def _error(actual: Tensor, expected: Tensor) -> float:
    if not expected.numel():
        return 0.0
    largest = expected.float().abs().max().clamp(min=torch.finfo(torch.float32).tiny)
    error = float((actual.float() - expected.float()).abs().max() / largest)
    return math.inf if math.isnan(error) else error


def samples_rightly(sampling: Sampling, device: torch.device) -> bool:
    """Whether the filters keep the reference's tokens, and the draw ranks them in its order."""
    filters = [Filter(0.7, 20, 0.9, 0.01), Filter(1.0, 0, 0.5, 0.0), Filter(1.0, 0, 1.0, 0.0)]
    # Quarters make ties, and leave no doubt about where top-p falls.
    logits = (16 * torch.randn(len(filters), sampling.vocab, generator=torch.Generator().manual_seed(0))).round() / 4
    temperatures = np.array([0.7, 1.0, 0.0])
    keys = np.arange(len(filters), dtype=np.uint64)
    reference, on_device = TorchBackend(), logits.to(device)

    floors = sampling.floors(on_device, filters)
    expected_floors = reference.cutoffs(logits, filters)
    kept, expected_kept = (logits.numpy() >= own[:, None] for own in (download(floors), expected_floors))
    ranking = as_ranking(download(sampling.rank(on_device, Draws(temperatures, floors, keys), 4)))
    expected = reference.draw(logits, Draws(temperatures, expected_floors, keys), 4)
    return np.array_equal(kept, expected_kept) and np.array_equal(ranking.tokens, expected.tokens)
