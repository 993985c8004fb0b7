"""Runs the same passes on a model and on its reference, and measures how far their logits differ."""

import random
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from saguaro.kv.batch import Batch
from saguaro.kv.pages import PageTable
from saguaro.ops.backend import Forward, Outputs
from saguaro.ops.cuda.check.against_reference import ReferenceOps
from saguaro.ops.reference import PlainMatrix, TorchBackend, TorchOps
from saguaro.runtime.runner import Runner


class ReferenceOnCudaWeights(TorchBackend):
    """The reference ops, for a decoder that the CUDA back end has loaded."""

    def compile(self, forward: Forward, state_width: int = 0) -> Callable[[Batch], Outputs]:
        return lambda batch: Outputs(forward(ReferenceOps(batch, self.device)), None)


class RoundingBackend(TorchBackend):
    """The reference ops with products in a 16-bit type. It shows how much of an error rounding alone explains."""

    def __init__(self, dtype: str) -> None:
        super().__init__()
        self._dtype = getattr(torch, dtype)

    def compile(self, forward: Forward, state_width: int = 0) -> Callable[[Batch], Outputs]:
        return lambda batch: Outputs(forward(_RoundingOps(batch, self.device, self._dtype)), None)


class _RoundingOps(TorchOps):
    def __init__(self, batch: Batch, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(batch, device)
        self._dtype = dtype

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._rounded(super().norm(x, weight, eps))

    def linear(self, x: Tensor, matrix: PlainMatrix) -> Tensor:
        return self._rounded(super().linear(self._rounded(x), PlainMatrix(self._rounded(matrix.weight), matrix.bias)))

    def _rounded(self, x: Tensor) -> Tensor:
        return x.to(self._dtype).float()


def tokens_needed(context: int, row_counts: Sequence[int]) -> int:
    """The KV that `logit_errors` takes, with room for its two sequences to end in half-empty pages."""
    return context + max(row_counts) + 3 * len(row_counts) + 64


def logit_errors(ours: Runner, reference: Runner, context: int, row_counts: Sequence[int]) -> list[Tensor]:
    """For a prompt and then for a pass of each size, every row's error as a share of the length of its logits.

    Rounding to bfloat16 mostly gives a hundredth or two, and logits that have nothing in common give about 1.4.
    """
    errors = []
    for actual, expected in zip(*(_passes(one, context, row_counts) for one in (ours, reference)), strict=True):
        error = (actual - expected).norm(dim=1) / expected.norm(dim=1)
        errors.append(error.nan_to_num(torch.inf, torch.inf))
    return errors


def _passes(runner: Runner, context: int, row_counts: Sequence[int]) -> Iterator[Tensor]:
    """Each pass after the prompts has a plain row of one sequence and a tree of another, and a path is committed."""
    words = random.Random(0)

    def text(length: int) -> list[int]:
        return words.choices(range(runner.vocab), k=length)

    plain, drafted = runner.pool.table(), runner.pool.table()
    _make_room(plain, 1)
    _make_room(drafted, context)
    yield _copied(runner.forward([plain.span(text(1), 1), drafted.span(text(context), 1)]))
    runner.commit([(plain, _slots(plain, [0])), (drafted, _slots(drafted, range(context)))])

    for count in row_counts:
        _make_room(plain, 1)
        spans = [plain.span(text(1), 1)]
        paths = [(plain, _slots(plain, [0]))]
        if count > 1:
            rows = count - 1
            _make_room(drafted, rows)
            # A verified token, and below it a binary tree.
            spans.append(drafted.span(text(rows), rows, [node // 2 - 1 for node in range(rows - 1)]))
            # The second child is accepted, so its KV has to move.
            paths.append((drafted, _slots(drafted, [0, 2] if rows > 2 else [0])))
        yield _copied(runner.forward(spans))
        runner.commit(paths)
    plain.release()
    drafted.release()


def _make_room(table: PageTable, rows: int) -> None:
    has_room = table.reserve(table.length + rows)
    assert has_room


def _slots(table: PageTable, rows: Sequence[int]) -> list[int]:
    return [table.slot(table.length + row) for row in rows]


def _copied(logits: Tensor) -> Tensor:
    """The next pass overwrites a graph's output."""
    return logits.to("cpu", torch.float32, copy=True)
