"""One run of the CPU's ops, as an op of the card's pass. Values cross through pinned buffers at fixed addresses."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from saguaro.arrays import Floats
from saguaro.kv.batch import Batch
from saguaro.ops.cpu import CpuBackend
from saguaro.ops.recorder import Recorder
from saguaro.runtime.split.stages import HostRun, Node

Work = Callable[[], None]


class Crossing:
    """What all the stages of a pass share."""

    def __init__(self) -> None:
        self.batch: Batch | None = None  # None in the passes that only prepare graphs
        # A buffer that has been outgrown stays, since graphs may hold its address.
        self._buffers = [torch.empty(0)]

    def views(self, shapes: Sequence[tuple[int, int]], device: torch.device) -> list[Tensor]:
        sizes = [rows * width for rows, width in shapes]
        if sum(sizes) > len(self._buffers[-1]):
            length = max(sum(sizes), 2 * len(self._buffers[-1]))
            self._buffers.append(torch.zeros(length, pin_memory=device.type == "cuda"))
        parts = self._buffers[-1][: sum(sizes)].split(sizes)
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


class HostStage:
    def __init__(self, run: HostRun, output_only: set[Node], backend: CpuBackend, crossing: Crossing) -> None:
        """`output_only` has the pass's nodes that have only the rows that want logits."""
        self.has_only_output_rows = [node in output_only for node in run.results]
        self._run = run
        self._output_only = output_only
        self._backend = backend
        self._crossing = crossing
        self._recorder: Recorder | None = None
        self._widths: list[int] = []  # of the results
        self._arrays: list[Floats] = []  # the inputs and then the results, of the pass in progress

    def run(
        self,
        inputs: Sequence[Tensor],
        rows: int,
        output_rows: int,
        device: torch.device,
        outside_graph: Callable[[Work], None],
    ) -> list[Tensor]:
        shapes = [(len(x), x.shape[1]) for x in inputs] + self.result_shapes(inputs, rows, output_rows)
        views = self._crossing.views(shapes, device)
        # Only CUDA's copies are known to end by the wait in `_work`.
        is_queued = device.type == "cuda"
        for view, x in zip(views, inputs, strict=False):
            view.copy_(x, non_blocking=is_queued)
        outside_graph(partial(self._work, [view.numpy() for view in views], device))
        return [view.to(device, non_blocking=is_queued, copy=True) for view in views[len(inputs) :]]

    def result_shapes(self, inputs: Sequence[Tensor], rows: int, output_rows: int) -> list[tuple[int, int]]:
        """The first call records the program, since only then are the inputs' widths known."""
        if self._recorder is None:
            self._recorder = self._record([x.shape[1] for x in inputs])
        counts = [output_rows if is_short else rows for is_short in self.has_only_output_rows]
        return list(zip(counts, self._widths, strict=True))

    def stand_in(self) -> "StandIn":
        return StandIn(self)

    def _record(self, widths: list[int]) -> Recorder:
        recorder, run, arrays = self._backend.recorder(), self._run, self._arrays
        values = {
            node: recorder.given(partial(_give, arrays, index), width, node in self._output_only)
            for index, (node, width) in enumerate(zip(run.inputs, widths, strict=True))
        }
        last_uses = {own: node for node in run.nodes for own in node.inputs}
        for node in run.nodes:
            node.apply(recorder, values)
            # A result is taken at once, since some ops overwrite their inputs.
            if node in run.results:
                self._widths.append(values[node].width)
                recorder.visit(values[node], partial(_take, arrays, len(widths) + run.results.index(node)))
            # Its buffer is used again once nothing refers to a value.
            for own in set(node.inputs):
                if last_uses[own] is node:
                    del values[own]
        return recorder

    def _work(self, arrays: list[Floats], device: torch.device) -> None:
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
        if self._crossing.batch is not None and self._recorder is not None:
            self._arrays[:] = arrays
            self._backend.replay(self._recorder, self._crossing.batch)


class StandIn:
    """For a card's self-check. It runs nothing, and makes each row of a result from the same row of an input."""

    def __init__(self, stage: HostStage) -> None:
        self.has_only_output_rows = stage.has_only_output_rows
        self._stage = stage

    def run(
        self,
        inputs: Sequence[Tensor],
        rows: int,
        output_rows: int,
        device: torch.device,
        outside_graph: Callable[[Work], None],
    ) -> list[Tensor]:
        results = []
        for count, width in self._stage.result_shapes(inputs, rows, output_rows):
            columns = torch.arange(width, device=device)
            source = next((x for x in inputs if len(x) == count), None)
            results.append(columns.sin().repeat(count, 1) if source is None else source[:, columns % source.shape[1]])
        return results


def _give(arrays: list[Floats], index: int, rows: Floats) -> None:
    np.copyto(rows, arrays[index][: len(rows)])


def _take(arrays: list[Floats], index: int, rows: Floats) -> None:
    """The card may have padded the batch."""
    arrays[index][: len(rows)] = rows
    arrays[index][len(rows) :] = 0
