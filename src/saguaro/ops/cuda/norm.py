"""The RMS norm, with the update of the residual stream that comes before it."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from saguaro.ops.cuda.arithmetic import inverse_rms
from saguaro.ops.cuda.launcher import Launcher, follow

# Narrow rows share a program, up to this many numbers.
_NUMBERS = 1024


class Norm(NamedTuple):
    weight: Tensor
    eps: float


class Update(NamedTuple):
    """The stream becomes (stream + norm(addend) * addend_factor) * total_factor."""

    addend: Tensor
    norm: Norm | None
    addend_factor: float
    total_factor: float


@triton.jit(do_not_specialize=["count"])
def _norm(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, count: int, eps: float,
    addend: tl.tensor, addend_weight: tl.tensor, total: tl.tensor,
    addend_eps: float, addend_factor: float, total_factor: float,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, PADDED: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    follow(CHAINED)
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = tl.arange(0, PADDED)[None, :]
    at = rows * WIDTH + columns
    exists = (rows < count) & (columns < WIDTH)
    values = tl.load(x + at, exists, 0.0)
    if addend is not None:
        added = tl.load(addend + at, exists, 0.0)
        if addend_weight is not None:
            added = (
                added * inverse_rms(added, WIDTH, addend_eps) * tl.load(addend_weight + columns, columns < WIDTH, 0.0)
            )
        values = (values + added * addend_factor) * total_factor
        tl.store(total + at, values, exists)
    normed = values * inverse_rms(values, WIDTH, eps) * tl.load(weight + columns, columns < WIDTH, 0.0)
    tl.store(out + at, normed, exists)


def normalize(
    launcher: Launcher, x: Tensor, norm: Norm, dtype: torch.dtype, update: Update | None = None
) -> tuple[Tensor, Tensor]:
    """The updated stream, and in `dtype` its norm over each run of columns that is as long as the weight.

    The tensors that it takes are float32 and contiguous.
    """
    width = len(norm.weight)
    count = x.numel() // width
    out = torch.empty_like(x, dtype=dtype)
    total = x
    updating: tuple[Tensor | float | None, ...] = (None, None, None, 0.0, 1.0, 1.0)
    if update is not None:
        total = torch.empty_like(x)
        weight, eps = update.norm or (None, 0.0)
        updating = (update.addend, weight, total, float(eps), float(update.addend_factor), float(update.total_factor))
    padded = triton.next_power_of_2(width)
    rows = max(1, _NUMBERS // padded)
    launcher.run(
        _norm,
        (triton.cdiv(count, rows),),
        *(x, norm.weight, out, count, float(norm.eps), *updating),
        *(width, rows, padded),
        warps=4 if padded <= 2048 else 16 if padded > 8192 else 8,
    )
    return total, out
