"""The back end for a GPU. It is not batch-invariant: cuBLAS and the split over keys both follow the number of rows."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from saguaro.arrays import Ints
from saguaro.kv.batch import Batch
from saguaro.ops.backend import Draws, Filter, Forward, Outputs, Ranking
from saguaro.ops.blocks import QuantizedBlocks
from saguaro.ops.cuda import draw, recurrence
from saguaro.ops.cuda.capture import GATE
from saguaro.ops.cuda.experts import Banks
from saguaro.ops.cuda.filters import cutoffs
from saguaro.ops.cuda.graphs import OnDevice, Passes
from saguaro.ops.cuda.inputs import Inputs
from saguaro.ops.cuda.ops import CudaOps
from saguaro.ops.cuda.product import QuantizedMatrix
from saguaro.ops.kinds import TRITON
from saguaro.ops.reference import PlainMatrix, TorchBackend
from saguaro.ops.reference_mixers import Memory
from saguaro.ops.transfers import download, upload

# Rows that are normalised together. Each takes several float64 copies of the vocabulary.
_EXACT_ROWS = 32
# Without a GPU the kernels run in Triton's interpreter, which keeps its state in globals: one thread at a time.
_INTERPRETER = threading.RLock()

Method = TypeVar("Method", bound=Callable[..., Any])


def _device_work(method: Method) -> Method:
    @functools.wraps(method)
    def wrapped(backend: "CudaBackend", *arguments: Any) -> Any:
        with backend.working():
            return method(backend, *arguments)

    return cast(Method, wrapped)


class CudaBackend(TorchBackend):
    """It works on the calling thread's current stream."""

    kind = TRITON

    # In plain torch these are a few kernels for a whole batch, and none makes the host wait.
    bias = _device_work(TorchBackend.bias)
    penalize = _device_work(TorchBackend.penalize)
    keep = _device_work(TorchBackend.keep)
    spread = _device_work(TorchBackend.spread)
    copy_slots = _device_work(TorchBackend.copy_slots)
    copy_states = _device_work(TorchBackend.copy_states)

    def matrix(self, weight: Tensor | QuantizedBlocks, bias: Tensor | None = None) -> PlainMatrix | QuantizedMatrix:
        if isinstance(weight, QuantizedBlocks):
            return QuantizedMatrix.of(weight, None if bias is None else self.vector(bias), self.device)
        own_bias = None if bias is None else bias.to(self.device, weight.dtype, copy=True)
        return PlainMatrix(weight.to(self.device, copy=True).contiguous(), own_bias)

    def compile(self, forward: Forward, state_width: int = 0) -> Callable[[Batch], Outputs]:
        # For quantised weights. Some models overflow float16, but Triton's interpreter has no bfloat16 product.
        dtype = torch.bfloat16 if self.device.type == "cuda" else torch.float16
        # cuDNN's attention would build a plan for every new length of prompt.
        torch.backends.cuda.enable_cudnn_sdp(False)
        banks: dict[int, Banks] = {}

        def on_device(inputs: Inputs) -> OnDevice:
            ops = CudaOps(inputs, dtype, banks)
            logits = forward(ops).tensor
            return OnDevice(logits, torch.cat(ops.emitted, 1) if ops.emitted else None)

        with GATE.capturing(), self._current():
            passes = Passes(on_device, self.device, state_width)

        def run(batch: Batch) -> Outputs:
            with self.working():
                logits, states = passes(batch)
                return Outputs(logits, None if states is None else download(states))

        return run

    @_device_work
    def fold(self, caches: Sequence[Memory], state: int, position: int, slots: Sequence[int]) -> None:
        recurrence.fold(caches, state, position, slots)

    @_device_work
    def cutoffs(self, logits: Tensor, filters: Sequence[Filter]) -> Tensor:
        return cutoffs(logits, filters)

    @_device_work
    def normalizers(self, logits: Tensor, rules: Sequence[tuple[float, float]]) -> list[float]:
        table = upload(np.array(rules, np.float64), self.device)
        parts = zip(logits.split(_EXACT_ROWS), table.split(_EXACT_ROWS), strict=True)
        found: list[float] = download(torch.cat([_normalizers(x, *own.split(1, 1)) for x, own in parts])).tolist()
        return found

    @_device_work
    def draw(self, logits: Tensor, draws: Draws, count: int) -> Ranking:
        return draw.as_ranking(download(draw.rank(logits, draws, count)))

    @_device_work
    def draw_and_rank(self, logits: Tensor, draws: Draws, count: int) -> tuple[Ints, Ranking]:
        tokens, scores = draw.as_ranking(download(draw.choose_and_rank(logits, draws, count)))
        return tokens[:, 0], Ranking(tokens[:, 1:], scores[:, 1:])

    @_device_work
    def choose_and_rank(self, logits: Tensor, draws: Draws, count: int) -> Tensor:
        """What `draw_and_rank` reads, left on the device."""
        return draw.choose_and_rank(logits, draws, count)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        with GATE.working(), self._current():
            yield

    def _current(self) -> contextlib.AbstractContextManager[object]:
        """Triton launches on the current device, wherever the tensors are."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else _INTERPRETER


def _normalizers(logits: Tensor, temperature: Tensor, floor: Tensor) -> Tensor:
    exact = logits.double().nan_to_num(-math.inf, math.inf, -math.inf)
    return temperature[:, 0] * (exact.masked_fill(exact < floor, -math.inf) / temperature).logsumexp(1)
