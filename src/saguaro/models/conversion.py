"""Reads a checkpoint's tensors at the precision asked for. Of all loading, only this needs torch."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from saguaro.arrays import Floats
from saguaro.models.blocks.weights import Kind, Name, Part
from saguaro.models.checkpoint import Checkpoint
from saguaro.models.precision import Precision
from saguaro.models.shard import Shard
from saguaro.ops.blocks import Blocks
from saguaro.ops.quantize import quantize


class Converted(NamedTuple):
    weight: torch.Tensor | Blocks
    bias: torch.Tensor | None


class Converter:
    def __init__(self, checkpoint: Checkpoint, precision: Precision, shard: Shard) -> None:
        self._checkpoint, self._precision, self._shard = checkpoint, precision, shard
        self._biased = checkpoint.architecture.biased
        self._already_quantized = checkpoint.quantized_encodings()

    def vector(self, name: Name, part: Part) -> Floats:
        return self.table(name, part).T.flatten()

    def table(self, name: Name, part: Part) -> Floats:
        values = self._checkpoint.tensor(name, part.rows, part.columns)
        numbers: Floats = values.dequantize() if isinstance(values, Blocks) else values.float().numpy()
        return numbers

    def bias(self, name: Name, part: Part, expert: int = 0) -> torch.Tensor:
        """One that goes into a sum over the ranks is added by the first alone."""
        if part.role not in self._biased or (part.columns and self._shard.rank):
            return torch.zeros(part.height)
        return torch.as_tensor(self._checkpoint.tensor(name.bias, part.rows, None, expert)).float()

    def rounded(self, factor: float) -> float:
        return float(self._in_our_type(torch.tensor(factor), self._checkpoint.dtype))

    def matrices(self, layer: int | None, parts: Sequence[Part], kind: Kind, expert: int) -> list[Converted]:
        """Neighbours of one encoding become one matrix."""
        named = [(Name(part.role, layer), part) for part in parts]
        read: list[Any] = [self._checkpoint.tensor(name, part.rows, part.columns, expert) for name, part in named]
        bits = self._precision.bits(kind)
        if bits and named[0][0] not in self._already_quantized:
            runs: list[torch.Tensor | Blocks] = [quantize(read[0] if len(read) == 1 else torch.cat(read), bits)]
        else:
            runs = [self._stacked(list(run)) for _, run in itertools.groupby(read, _encoding)]
        if kind == "table" or not any(part.role in self._biased for part in parts):
            return [Converted(run, None) for run in runs]
        bias = torch.cat([self.bias(name, part, expert) for name, part in named])
        return list(map(Converted, runs, bias.split([run.shape[0] for run in runs])))

    def _stacked(self, parts: list[Any]) -> torch.Tensor | Blocks:
        if isinstance(parts[0], Blocks):
            return parts[0] if len(parts) == 1 else Blocks.stack(parts)
        weight: torch.Tensor = parts[0] if len(parts) == 1 else torch.cat(parts)
        return self._in_our_type(weight, str(weight.dtype).removeprefix("torch."))

    def _in_our_type(self, weight: torch.Tensor, stored: str) -> torch.Tensor:
        return weight.to(getattr(torch, self._precision.weight_dtype(stored)))


def _encoding(weight: torch.Tensor | Blocks) -> object:
    return weight.encoding if isinstance(weight, Blocks) else weight.dtype
