"""Tensors that a file holds in another form than the one that we read. Nothing is copied until rows are asked for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from saguaro.arrays import Ints
from saguaro.checkpoints.entries import Entry
from saguaro.checkpoints.number_types import safetensors_type
from saguaro.errors import ModelError


@dataclass(frozen=True, kw_only=True)
class AlternateRows(Entry):
    """Every other row of each expert's matrix, or every other number of its bias."""

    whole: Entry
    first: int

    @staticmethod
    def of(whole: Entry, first: int) -> "AlternateRows":
        experts, rows, *columns = whole.shape
        shape = (experts, rows // 2, *columns)
        return AlternateRows(whole.path, shape, whole.type, whole.start, whole=whole, first=first)

    @property
    def end(self) -> int:
        return self.whole.end

    def raw(self, rows: Ints, width: int) -> NDArray[np.uint8]:
        return self.whole.raw(2 * rows + self.first, width)


@dataclass(frozen=True, kw_only=True)
class Stack(Entry):
    """The matrices of several experts, as one tensor."""

    parts: tuple[Entry, ...]

    @staticmethod
    def of(parts: Sequence[Entry]) -> "Stack":
        first = parts[0]
        if any((part.shape, part.type) != (first.shape, first.type) for part in parts):
            raise ModelError("the experts of a layer differ in shape or type, which is not supported")
        return Stack(first.path, (len(parts), *first.shape), first.type, first.start, parts=tuple(parts))

    @property
    def end(self) -> int:
        return self.parts[0].end

    def raw(self, rows: Ints, width: int) -> NDArray[np.uint8]:
        """The rows must all be one expert's."""
        experts, own_rows = np.divmod(rows, math.prod(self.shape[1:]) // width)
        [expert] = np.unique(experts)
        return self.parts[int(expert)].raw(own_rows, width)


@dataclass(frozen=True, kw_only=True)
class PlusOne(Entry):
    """The weights of a norm that multiplies by one more than is stored."""

    stored: Entry

    @staticmethod
    def of(stored: Entry) -> "PlusOne":
        if stored.type.is_quantized or stored.type.remedy:
            raise ModelError(f"a norm of the type {stored.type.name} is not supported")
        return PlusOne(stored.path, stored.shape, safetensors_type("F32"), stored.start, stored=stored)

    @property
    def end(self) -> int:
        return self.stored.end

    def raw(self, rows: Ints, width: int) -> NDArray[np.uint8]:
        import torch

        values = torch.as_tensor(self.stored.read(rows, width)).float() + 1
        return values.numpy().view(np.uint8)
