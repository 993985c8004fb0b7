"""Sums and activations for use inside kernels. Each gives the same bits in whichever kernel it is used."""

import math
from dataclasses import dataclass

import triton
import triton.language as tl

from saguaro.ops.rules import Activation

# The tanh form of GELU is x * sigmoid(_GELU_SLOPE * (x + _GELU_CUBE * x^3)).
_GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))
_GELU_CUBE = tl.constexpr(0.044715)


@dataclass(frozen=True)
class Curve:
    """An `Activation` as a constant of a kernel. Triton would take a named tuple apart."""

    name: str
    slope: float
    limit: float | None
    shift: float

    @staticmethod
    def of(rule: Activation) -> "Curve":
        return Curve(rule.curve, rule.slope, rule.limit if math.isfinite(rule.limit) else None, rule.shift)


@triton.jit
def ordered_sum(x: tl.tensor) -> tl.tensor:
    """The sum of each row of a matrix, as a tree of neighbouring pairs.

    The order of `tl.sum` follows the way that the compiler spreads a tile over threads. Two numbers have only one.
    """
    rows: tl.constexpr = x.shape[0]
    for _ in tl.static_range(16):
        if x.shape[1] > 1:
            x = tl.sum(tl.reshape(x, [rows, x.shape[1] // 2, 2]), 2)
    return tl.reshape(x, [rows])


@triton.jit
def inverse_rms(x: tl.tensor, WIDTH: tl.constexpr, eps: float) -> tl.tensor:
    """[rows, 1]: what the RMS norm multiplies each row by. The columns from WIDTH on are zero."""
    return tl.rsqrt(ordered_sum(x * x) / WIDTH + eps)[:, None]


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-tl.maximum(x, -80.0, tl.PropagateNan.ALL)))


@triton.jit
def activated(x: tl.tensor, CURVE: tl.constexpr) -> tl.tensor:
    if CURVE.limit is not None:
        x = tl.minimum(x, CURVE.limit, tl.PropagateNan.ALL)
    if CURVE.name == "silu":
        x = x * sigmoid(CURVE.slope * x)
    elif CURVE.name == "gelu":
        x = x * sigmoid((x + x * x * x * _GELU_CUBE) * _GELU_SLOPE)
    elif CURVE.name == "sigmoid":
        x = sigmoid(x)
    else:
        x = 2 * sigmoid(2 * x) - 1  # tanh
    return x


@triton.jit
def gated(gates: tl.tensor, ups: tl.tensor, CURVE: tl.constexpr) -> tl.tensor:
    if CURVE.limit is not None:
        ups = tl.clamp(ups, -CURVE.limit, CURVE.limit, tl.PropagateNan.ALL)
    return activated(gates, CURVE) * (ups + CURVE.shift)
