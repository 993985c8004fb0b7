"""Activations that are computed only when they are needed, so that neighbouring ops can share a kernel.

A value means float32 numbers, which are rounded only as they enter a product. Each fused kernel does the very
operations that the separate ones would, so what is fused changes no bit.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from saguaro.ops.cuda import elementwise, product
from saguaro.ops.cuda.arithmetic import Curve
from saguaro.ops.cuda.launcher import Launcher
from saguaro.ops.cuda.matrices import CudaMatrix
from saguaro.ops.cuda.norm import Norm, Update, normalize
from saguaro.ops.cuda.tiles import Shape, Tiling, reference_tile


@dataclass
class Value:
    source: "Tensor | Product | Scaled | Sum | Normed"  # it is replaced by the result
    has_only_output_rows: bool = False  # it is the result of `Ops.outputs`


class Product(NamedTuple):
    x: Value
    matrix: CudaMatrix


class Scaled(NamedTuple):
    x: Value
    factor: float


class Sum(NamedTuple):
    stream: Value
    addend: Value


@dataclass
class Normed:
    x: Value
    norm: Norm
    results: dict[torch.dtype, Tensor] = field(default_factory=dict)  # the kernel rounds them itself


@dataclass
class Evaluator:
    launcher: Launcher
    tiling: Tiling
    dtype: torch.dtype  # what products with quantised weights take, and what attention gives

    def tensor(self, value: Value, dtype: torch.dtype = torch.float32) -> Tensor:
        source = value.source
        match source:
            case Normed():
                if dtype not in source.results:
                    source.results[dtype] = self._normalize(source, dtype)
                return source.results[dtype]
            case Product():
                computed = self._multiply(source, None)
            case Scaled(x, factor):
                computed = self.tensor(x) * factor
            case Sum(stream, addend):
                computed = self.tensor(stream) + self.tensor(addend)
            case _:
                computed = source
        value.source = computed
        return computed.to(dtype)

    def gate(self, gate_up: Value, curve: Curve) -> Tensor:
        source = gate_up.source
        if not isinstance(source, Product):
            return elementwise.gate(self.launcher, self.tensor(gate_up), curve, self.dtype)
        if self.launcher.features.fused_kernels:
            return self._multiply(source, curve)
        return elementwise.gate(self.launcher, self.tensor(gate_up), curve, source.matrix.input_dtype(self.dtype))

    def _multiply(self, source: Product, curve: Curve | None) -> Tensor:
        matrix = source.matrix
        x = matrix.in_stored_order(self.tensor(source.x, matrix.input_dtype(self.dtype)))
        shape = Shape.of(matrix, x.dtype, curve)
        self.tiling.examples.setdefault(shape, matrix)
        tile = self.tiling.tile(shape, len(x)) if self.launcher.features.tuned_tiles else reference_tile(shape)
        return product.multiply(self.launcher, x, matrix, curve, tile)

    def _normalize(self, source: Normed, dtype: torch.dtype) -> Tensor:
        """If the norm is of a sum that nobody has needed yet, its kernel also works that out."""
        total, total_factor = _unscaled(source.x)
        terms = total.source
        if not isinstance(terms, Sum) or not self.launcher.features.fused_kernels:
            return normalize(self.launcher, self.tensor(source.x), source.norm, dtype)[1]

        addend, addend_factor = _unscaled(terms.addend)
        addend_norm = None
        inner = addend.source
        if isinstance(inner, Normed) and len(inner.norm.weight) == len(source.norm.weight):
            addend = inner.x
            addend_norm = inner.norm
        update = Update(self.tensor(addend), addend_norm, addend_factor, total_factor)
        source.x.source, normed = normalize(self.launcher, self.tensor(terms.stream), source.norm, dtype, update)
        return normed


def _unscaled(value: Value) -> Scaled:
    return value.source if isinstance(value.source, Scaled) else Scaled(value, 1.0)
