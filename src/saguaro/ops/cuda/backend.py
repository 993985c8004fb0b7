"""The back end for a GPU: it holds the weights, and turns a model's pass into tuned and checked graphs."""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from saguaro.arrays import Ints
from saguaro.kv.batch import Batch
from saguaro.ops.backend import Draws, Filter, Forward, Outputs, Ranking
from saguaro.ops.blocks import QuantizedBlocks
from saguaro.ops.cuda import recurrence
from saguaro.ops.cuda.capture import GATE, made_current, working_on
from saguaro.ops.cuda.check.verdict import Report, SelfCheck
from saguaro.ops.cuda.draw import as_ranking
from saguaro.ops.cuda.graphs import Passes
from saguaro.ops.cuda.launcher import Features, Launcher
from saguaro.ops.cuda.matrices import CudaMatrix
from saguaro.ops.cuda.ops import Model
from saguaro.ops.cuda.sampling import Sampling
from saguaro.ops.cuda.state_arrays import DeviceStateArrays
from saguaro.ops.kinds import TRITON
from saguaro.ops.reference import TorchBackend
from saguaro.ops.reference_mixers import Memory
from saguaro.ops.transfers import download, upload

logger = logging.getLogger(__name__)

# Rows that are normalised together. Each takes several float64 copies of the vocabulary.
_EXACT_ROWS = 32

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
    read_units = _device_work(TorchBackend.read_units)
    write_units = _device_work(TorchBackend.write_units)

    def __init__(self, device: str, checks: bool | None = None) -> None:
        """With `checks`, each pass is tuned and checked as it is compiled. By default that is on a GPU."""
        super().__init__(device)
        self.state_arrays = DeviceStateArrays(self.device)
        self.report: Report = logger.debug  # it is told what the self-check finds
        self._checks = self.device.type == "cuda" if checks is None else checks
        self._features = Features.of(self.device)
        self._sampling = Sampling(Launcher(Features()), self.device)

    def matrix(self, weight: Tensor | QuantizedBlocks, bias: Tensor | None = None) -> CudaMatrix:
        return CudaMatrix.of(weight, None if bias is None else self.vector(bias), self.device)

    def compile(self, forward: Forward, state_width: int = 0) -> Callable[[Batch], Outputs]:
        model = Model(forward, self.device, state_width)
        with GATE.capturing(), made_current(self.device):
            check = SelfCheck(model, self.report) if self._checks else None
            if check:
                self._features = check.usable(self._features)
            passes = Passes(model, self._features)
            if passes.logit_width > self._sampling.vocab:
                self._sampling = Sampling(Launcher(self._features), self.device, passes.logit_width)
                if check:
                    check.check_sampling(self._sampling)

        def run(batch: Batch) -> Outputs:
            with self.working():
                logits, states, _ = passes(batch)
                # The next pass overwrites both, and a head may run one before it uses the states.
                return Outputs(logits, None if states is None else states.clone())

        return run

    @_device_work
    def fold(self, caches: Sequence[Memory], state: int, position: int, slots: Sequence[int]) -> None:
        recurrence.fold(Launcher(self._features), caches, state, position, slots)

    @_device_work
    def cutoffs(self, logits: Tensor, filters: Sequence[Filter]) -> Tensor:
        return self._sampling.floors(logits, filters)

    @_device_work
    def normalizers(self, logits: Tensor, rules: Sequence[tuple[float, float]]) -> list[float]:
        table = upload(np.array(rules, np.float64), self.device)
        parts = zip(logits.split(_EXACT_ROWS), table.split(_EXACT_ROWS), strict=True)
        found: list[float] = download(torch.cat([_normalizers(x, *own.split(1, 1)) for x, own in parts])).tolist()
        return found

    @_device_work
    def draw(self, logits: Tensor, draws: Draws, count: int) -> Ranking:
        return as_ranking(download(self._sampling.rank(logits, draws, count)))

    @_device_work
    def draw_and_rank(self, logits: Tensor, draws: Draws, count: int) -> tuple[Ints, Ranking]:
        tokens, scores = as_ranking(download(self._sampling.choose_and_rank(logits, draws, count)))
        return tokens[:, 0], Ranking(tokens[:, 1:], scores[:, 1:])

    @_device_work
    def top_k(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        scores, tokens = self._sampling.rank(logits, Draws.greedy(len(logits)), count).unbind(2)
        return torch.where(scores > -math.inf, tokens, -1).long(), scores.float()

    @_device_work
    def choose_and_rank(self, logits: Tensor, draws: Draws, count: int) -> Tensor:
        """What `draw_and_rank` reads, left on the device."""
        return self._sampling.choose_and_rank(logits, draws, count)

    def working(self) -> contextlib.AbstractContextManager[None]:
        return working_on(self.device)


def _normalizers(logits: Tensor, temperature: Tensor, floor: Tensor) -> Tensor:
    exact = logits.double().nan_to_num(-math.inf, math.inf, -math.inf)
    return temperature[:, 0] * (exact.masked_fill(exact < floor, -math.inf) / temperature).logsumexp(1)
