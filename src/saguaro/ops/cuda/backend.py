"""The ops on a GPU. It is not batch-invariant: cuBLAS and the split over keys both follow the number of rows."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from saguaro.kv.batch import POSITION, TOKEN, Batch
from saguaro.ops.backend import Draws, Filter, Forward, HeadNorm, Ranking, Reduce
from saguaro.ops.cuda import attention, draw, product, rows
from saguaro.ops.cuda.graphs import Passes
from saguaro.ops.cuda.inputs import Inputs
from saguaro.ops.cuda.product import QuantizedMatrix
from saguaro.ops.quantize import Blocks
from saguaro.ops.reference import PlainMatrix, TorchBackend, embedded, rotary

# Rows that are filtered together. Each takes several float64 copies of the vocabulary.
_EXACT_ROWS = 32


@dataclass
class Value:
    """A sum is left for the norm that follows to work out, which saves a kernel."""

    base: Tensor
    addend: Tensor | None = None

    @property
    def tensor(self) -> Tensor:
        return self.base if self.addend is None else self.base + self.addend


class CudaOps:
    """The residual stream is float32. Other activations have the embedding's type, as cuBLAS wants them."""

    def __init__(self, inputs: Inputs, dtype: torch.dtype) -> None:
        self._inputs = inputs
        self._dtype = dtype

    def embed(self, table: PlainMatrix | QuantizedMatrix, first: int = 0) -> Value:
        tokens = self._inputs.rows[:, TOKEN] - first
        if isinstance(table, QuantizedMatrix):
            return Value(embedded(table.channels, len(table.codes), tokens))
        self._dtype = table.weight.dtype
        return Value(embedded(table.weight.__getitem__, len(table.weight), tokens))

    def rotary(self, frequencies: Tensor, scale: float) -> Value:
        return Value(rotary(self._inputs.rows[:, POSITION], frequencies, scale))

    def add(self, a: Value, b: Value) -> Value:
        return Value(a.tensor, b.tensor)

    def join(self, a: Value, b: Value) -> Value:
        return Value(torch.cat([a.tensor, b.tensor], 1))

    def norm(self, x: Value, weight: Tensor, eps: float) -> Value:
        x.base, out = rows.norm(x.base, x.addend, weight, eps, self._dtype)
        x.addend = None
        return Value(out)

    def linear(self, x: Value, matrix: PlainMatrix | QuantizedMatrix) -> Value:
        if isinstance(matrix, QuantizedMatrix):
            return Value(product.multiply(x.tensor, matrix))
        return Value(torch.nn.functional.linear(x.tensor.to(matrix.weight.dtype), matrix.weight, matrix.bias))

    def gate(self, gate_up: Value) -> Value:
        return Value(rows.gate(gate_up.tensor))

    def attention(self, qkv: Value, cos_sin: Value, cache: Tensor, layer: int, norm: HeadNorm | None) -> Value:
        queries = rows.rotate_and_store(qkv.tensor, cos_sin.tensor, self._inputs.rows, cache[layer], norm)
        return Value(attention.attend(queries, cache[layer], self._inputs, self._dtype))

    def outputs(self, x: Value) -> Value:
        return Value(x.tensor[self._inputs.outputs])

    def all_reduce(self, x: Value, reduce: Reduce) -> Value:
        reduce(total := x.tensor)
        return Value(total)


class CudaBackend(TorchBackend):
    """It works on the calling thread's current stream."""

    def matrix(self, weight: Tensor | Blocks, bias: Tensor | None = None) -> PlainMatrix | QuantizedMatrix:
        if isinstance(weight, Blocks):
            return QuantizedMatrix.of(weight, None if bias is None else self.vector(bias), self.device)
        own_bias = None if bias is None else bias.to(self.device, weight.dtype, copy=True)
        return PlainMatrix(weight.to(self.device, copy=True).contiguous(), own_bias)

    def compile(self, forward: Forward) -> Callable[[Batch], Tensor]:
        # For quantised weights. Some models overflow float16, but Triton's interpreter has no bfloat16 product.
        dtype = torch.bfloat16 if self.device.type == "cuda" else torch.float16
        # cuDNN's attention would build a plan for every new length of prompt.
        torch.backends.cuda.enable_cudnn_sdp(False)
        with self._current():
            passes = Passes(lambda inputs: forward(CudaOps(inputs, dtype)).tensor, self.device)

        def run(batch: Batch) -> Tensor:
            with self._current():
                return passes(batch)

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
