"""The back end for a GPU. It is not batch-invariant: cuBLAS and the split over keys both follow the number of rows."""

import contextlib
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from saguaro.kv.batch import Batch
from saguaro.ops.backend import Draws, Filter, Forward, Outputs, Ranking
from saguaro.ops.blocks import Blocks
from saguaro.ops.cuda import draw
from saguaro.ops.cuda.graphs import OnDevice, Passes
from saguaro.ops.cuda.inputs import Inputs
from saguaro.ops.cuda.ops import CudaOps
from saguaro.ops.cuda.product import QuantizedMatrix
from saguaro.ops.reference import PlainMatrix, TorchBackend

# Rows that are filtered together. Each takes several float64 copies of the vocabulary.
_EXACT_ROWS = 32


class CudaBackend(TorchBackend):
    """It works on the calling thread's current stream."""

    def matrix(self, weight: Tensor | Blocks, bias: Tensor | None = None) -> PlainMatrix | QuantizedMatrix:
        if isinstance(weight, Blocks):
            return QuantizedMatrix.of(weight, None if bias is None else self.vector(bias), self.device)
        own_bias = None if bias is None else bias.to(self.device, weight.dtype, copy=True)
        return PlainMatrix(weight.to(self.device, copy=True).contiguous(), own_bias)

    def compile(self, forward: Forward, state_width: int = 0) -> Callable[[Batch], Outputs]:
        # For quantised weights. Some models overflow float16, but Triton's interpreter has no bfloat16 product.
        dtype = torch.bfloat16 if self.device.type == "cuda" else torch.float16
        # cuDNN's attention would build a plan for every new length of prompt.
        torch.backends.cuda.enable_cudnn_sdp(False)

        def on_device(inputs: Inputs) -> OnDevice:
            ops = CudaOps(inputs, dtype)
            logits = forward(ops).tensor
            return OnDevice(logits, torch.cat(ops.emitted, 1) if ops.emitted else None)

        with self._current():
            passes = Passes(on_device, self.device, state_width)

        def run(batch: Batch) -> Outputs:
            with self._current():
                logits, states = passes(batch)
            return Outputs(logits, None if states is None else states.to("cpu", copy=True).numpy())

        return run

    def cutoffs(self, logits: Tensor, filters: Sequence[Filter]) -> list[float]:
        return self._by_rows(_cutoffs, logits, filters)

    def normalizers(self, logits: Tensor, rules: Sequence[tuple[float, float]]) -> list[float]:
        return self._by_rows(_normalizers, logits, rules)

    def draw(self, logits: Tensor, draws: Draws, count: int) -> Ranking:
        with self._current():
            return draw.draw(logits, draws, count)

    def _by_rows(self, op: Callable[..., Tensor], logits: Tensor, rules: Sequence[Sequence[float]]) -> list[float]:
        """`op` takes float64 logits, in which NaN is a token that cannot be drawn, and a column for each field."""
        table = torch.tensor(rules, dtype=torch.float64).to(self.device, non_blocking=True)
        parts = zip(logits.split(_EXACT_ROWS), table.split(_EXACT_ROWS), strict=True)
        found = [op(x.double().nan_to_num(-math.inf, math.inf, -math.inf), *own.split(1, 1)) for x, own in parts]
        return torch.cat(found).tolist()

    def _current(self) -> contextlib.AbstractContextManager[object]:
        """Triton launches on the current device, wherever the tensors are."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext()


def _cutoffs(logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    ranked = logits.sort(descending=True).values
    least = (ranked[:, :1] + temperature * min_p.log()).float()
    kth = ranked.gather(1, (top_k.long().clamp(0, ranked.shape[1]) - 1) % ranked.shape[1])
    kept = (ranked >= kth) & ~(ranked < least)
    short = (ranked.masked_fill(~kept, -math.inf).div(temperature).softmax(1).cumsum(1) < top_p) | (top_p == 1)
    return ranked.gather(1, torch.minimum(short.sum(1), kept.sum(1) - 1)[:, None])[:, 0]


def _normalizers(logits: Tensor, temperature: Tensor, floor: Tensor) -> Tensor:
    return temperature[:, 0] * (logits.masked_fill(logits < floor, -math.inf) / temperature).logsumexp(1)
