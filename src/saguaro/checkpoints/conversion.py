"""Reads a checkpoint's tensors at the precision asked for. Of all loading, only this needs torch."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, cast

import torch

from saguaro.arrays import Floats
from saguaro.checkpoints.checkpoint import Checkpoint
from saguaro.checkpoints.precision import Precision
from saguaro.models.blocks.weights import Kind, Name, Part
from saguaro.models.shard import Shard
from saguaro.ops.blocks import AnyTensor, QuantizedBlocks
from saguaro.ops.quantize import quantize


class Converted(NamedTuple):
    weight: AnyTensor
    bias: torch.Tensor | None


class Converter:
    def __init__(self, checkpoint: Checkpoint, precision: Precision, shard: Shard) -> None:
        self._checkpoint = checkpoint
        self._precision = precision
        self._shard = shard
        self._biased = checkpoint.architecture.biased
        self._already_quantized = checkpoint.quantized_encodings()

    def vector(self, name: Name, part: Part) -> Floats:
        return self.table(name, part).T.flatten()

    def table(self, name: Name, part: Part) -> Floats:
        values = self._checkpoint.tensor(name, part.rows, part.columns)
        numbers: Floats = values.dequantize() if isinstance(values, QuantizedBlocks) else values.float().numpy()
        return numbers

    def bias(self, name: Name, part: Part, expert: int = 0) -> torch.Tensor:
        """Zeros if the role has no bias. Where the ranks' products are summed, only rank 0 adds the bias."""
        if part.role not in self._biased or (part.columns and self._shard.rank):
            return torch.zeros(part.height)
        return torch.as_tensor(self._checkpoint.tensor(name.bias, part.rows, None, expert)).float()

    def rounded(self, factor: float) -> float:
        return float(self._in_our_type(torch.tensor(factor), self._checkpoint.dtype))

    def matrices(self, layer: int | None, parts: Sequence[Part], kind: Kind, expert: int) -> list[Converted]:
        """Fuses the parts into one matrix. If they differ in encoding, each run of like neighbours becomes one."""
        named = [(Name(part.role, layer), part) for part in parts]
        tensors = [self._checkpoint.tensor(name, part.rows, part.columns, expert) for name, part in named]
        bits = self._precision.bits(kind)
        first_name, _ = named[0]
        needed = self._checkpoint.architecture.tensors.get(first_name)
        kind_of = partial(_kind_of, is_expert=bool(needed and needed.experts))
        fused: list[AnyTensor]
        if bits and first_name not in self._already_quantized:
            fused = [quantize(_concatenated(tensors), bits)]
        else:
            fused = [self._stacked(list(alike)) for _, alike in itertools.groupby(tensors, kind_of)]
        if kind == "table" or not any(part.role in self._biased for part in parts):
            return [Converted(matrix, None) for matrix in fused]
        bias = torch.cat([self.bias(name, part, expert) for name, part in named])
        biases = bias.split([matrix.shape[0] for matrix in fused])
        return list(map(Converted, fused, biases))

    def _stacked(self, parts: list[AnyTensor]) -> AnyTensor:
        """The parts have one encoding."""
        if isinstance(parts[0], QuantizedBlocks):
            return parts[0] if len(parts) == 1 else QuantizedBlocks.stack(cast(list[QuantizedBlocks], parts))
        weight = _concatenated(parts)
        return self._in_our_type(weight, str(weight.dtype).removeprefix("torch."))

    def _in_our_type(self, weight: torch.Tensor, stored: str) -> torch.Tensor:
        return weight.to(getattr(torch, self._precision.weight_dtype(stored)))


def _concatenated(parts: list[AnyTensor]) -> torch.Tensor:
    """For parts that are not quantised. A single one is not copied."""
    tensors = cast(list[torch.Tensor], parts)
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


def _kind_of(weight: AnyTensor, is_expert: bool) -> object:
    """Matrices can be fused if this is equal."""
    if not isinstance(weight, QuantizedBlocks):
        return weight.dtype
    if weight.order is None:
        return weight.encoding
    # All the experts of a layer have to be fused alike, whether or not their parts happen to share an order.
    return id(weight) if is_expert else (weight.encoding, weight.order.tobytes())
