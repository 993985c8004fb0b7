"""Memory for the CPU kernels, and the matrices that lie in it. A page costs nothing until it is written."""

import contextlib
import math
import mmap
import threading
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from saguaro.arrays import Bytes, Floats
from saguaro.errors import CapacityError
from saguaro.ops import _native
from saguaro.ops.blocks import PIECE, Encoding

HUGE_PAGE_BYTES = 2 << 20


def zeros(size_bytes: int, in_huge_pages: bool = False) -> Bytes:
    try:
        memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise CapacityError(f"not enough memory for another {size_bytes / 1e9:.2f} GB: {error}") from None
    if in_huge_pages:
        ask_for_huge_pages(memory)
    return np.frombuffer(memory, np.uint8)


def ask_for_huge_pages(memory: mmap.mmap) -> None:
    with contextlib.suppress(AttributeError, OSError):  # only Linux has them to ask for
        memory.madvise(mmap.MADV_HUGEPAGE)


class Arena:
    """Hands out zeroed memory from long stretches of huge pages, which small matrices then share."""

    _STRETCH_BYTES = 128 << 20

    def __init__(self) -> None:
        self._rest: Bytes = np.empty(0, np.uint8)
        self._lock = threading.Lock()

    def take(self, *shape: int) -> Bytes:
        size = math.prod(shape)
        with self._lock:
            if size > len(self._rest):
                whole = zeros(max(size, self._STRETCH_BYTES) + HUGE_PAGE_BYTES, in_huge_pages=True)
                self._rest = whole[-whole.ctypes.data % HUGE_PAGE_BYTES :]
            taken = self._rest[:size]
            padding = -size % 64  # the next array starts on a cache line
            self._rest = self._rest[size + padding :]
        return taken.reshape(shape)


class Packed(NamedTuple):
    encoding: Encoding
    outputs: int
    inputs: int
    panels: Bytes  # [panel, byte]; see ops/cpu_layout.py
    bias: Floats | None  # padded like the panels
    channel_scales: Floats | None = None  # likewise
    order: NDArray[np.int32] | None = None

    def native(self) -> _native.Matrix:
        """The kernels' handle to the matrix. It points into the arrays, and keeps them alive."""
        own = self.encoding
        number, block, grouping = _native.Number[own.number], own.block, _native.Grouping.none
        group = (own.block if own.has_groups else 0, number)
        if own.has_groups:  # one kernel serves groups of any length, and any type of scale
            number, block = _native.Number.float16, PIECE
            grouping = _native.Grouping.floats if own.is_float else _native.Grouping.integers
        kind = (number, own.bits, block, own.has_offset, own.level_bits, own.factor_bits, grouping)
        levels = [level + own.zero_point for level in own.levels]
        factors = (own.factor_step, own.factor_first)
        return _native.Matrix(
            self.panels,
            self.bias,
            kind,
            self.outputs,
            self.inputs,
            levels,
            *factors,
            self.channel_scales,
            self.order,
            group,
        )
