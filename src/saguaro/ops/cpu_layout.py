"""How the CPU kernels want weights and caches to lie in memory.

A matrix is cut into panels of LANES output channels. A panel is one forward stream over the inputs,
in which each vector lane belongs to one channel:

- float32, float16: [input][lane].
- bfloat16: [input pair][lane][2], so that a shift and a mask each make a float32 vector.
- int8: for each block, [lane] scales and [lane] offsets if any, in float16 or float32, then the
  codes plus 128 as [input / 4][lane][4].
- int4: the same with unsigned codes, and two groups of four inputs in the low and the high nibbles.
"""

import contextlib
import math
import mmap
import threading
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from saguaro.errors import CapacityError
from saguaro.ops import _native
from saguaro.ops.quantize import Blocks
from saguaro.ops.rules import KvShape, StateShape

LANES = _native.LANES
_HUGE_PAGE_BYTES = 2 << 20


class Format(NamedTuple):
    storage: str  # the name of a _native.Storage
    block: int
    has_offset: bool
    wide_scales: bool
    outputs: int
    inputs: int


class Packed(NamedTuple):
    panels: NDArray[np.uint8]  # [panel, byte]
    format: Format


def _map(size_bytes: int) -> mmap.mmap:
    try:
        return mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise CapacityError(f"not enough memory for another {size_bytes / 1e9:.2f} GB: {error}") from None


class Arena:
    """Hands out zeroed memory from long stretches of huge pages, which small matrices then share."""

    _STRETCH_BYTES = 128 << 20

    def __init__(self) -> None:
        self._rest: NDArray[np.uint8] = np.empty(0, np.uint8)
        self._lock = threading.Lock()

    def take(self, *shape: int) -> NDArray[np.uint8]:
        size = math.prod(shape)
        with self._lock:
            if size > len(self._rest):
                memory = _map(max(size, self._STRETCH_BYTES) + _HUGE_PAGE_BYTES)
                with contextlib.suppress(AttributeError, OSError):  # only Linux has them to ask for
                    memory.madvise(mmap.MADV_HUGEPAGE)
                whole = np.frombuffer(memory, np.uint8)
                self._rest = whole[-whole.ctypes.data % _HUGE_PAGE_BYTES :]
            taken, self._rest = self._rest[:size], self._rest[size + -size % 64 :]
        return taken.reshape(shape)


def pad_outputs(x: Tensor) -> Tensor:
    return _pad(x, 0, LANES * _native.STRIP_PANELS)


def _pad(x: Tensor, dim: int, multiple: int) -> Tensor:
    extra = -x.shape[dim] % multiple
    return torch.nn.functional.pad(x, (0, 0) * (x.dim() - 1 - dim) + (0, extra)) if extra else x


def pack_dense(weight: Tensor, arena: Arena) -> NDArray[np.uint8]:
    weight = _pad(pad_outputs(weight), 1, _native.INPUT_ALIGNMENT).contiguous()
    words = weight.view(torch.int16 if weight.dtype == torch.float16 else torch.int32)
    source = words.unflatten(0, (-1, LANES)).transpose(1, 2)
    panels = arena.take(len(source), source[0].numel() * words.itemsize)
    torch.from_numpy(panels).view(words.dtype).view(source.shape).copy_(source)
    return panels


def pack_blocks(weight: Blocks, arena: Arena) -> NDArray[np.uint8]:
    block = weight.codes.shape[2]

    def by_panel(x: Tensor) -> Tensor:  # [panel, lane, block, ...]
        return torch.unflatten(_pad(pad_outputs(x), 1, _native.INPUT_ALIGNMENT // block), 0, (-1, LANES))

    codes = by_panel(weight.codes).view(torch.uint8) + weight.zero_point
    words = codes.view(torch.int32)
    if weight.bits == 4:
        words = words[..., 0::2] | words[..., 1::2] << 4
    headers = [by_panel(x) for x in (weight.scales, weight.offsets) if x is not None]
    count, _, blocks, groups = words.shape
    header_bytes = weight.scales.itemsize * LANES * len(headers)
    panels = arena.take(count, blocks, header_bytes + 4 * LANES * groups)
    target = torch.from_numpy(panels)
    target[..., :header_bytes].view(weight.scales.dtype).copy_(torch.cat(headers, 1).transpose(1, 2))
    target[..., header_bytes:].view(torch.int32).unflatten(2, (groups, LANES)).copy_(words.permute(0, 2, 3, 1))
    return panels.reshape(count, -1)


def kv_cache(shape: KvShape, slots: int, dtype: str) -> _native.Cache:
    """The layout of `Cache` in csrc/kernels.h. A page takes up memory only once it is written."""
    dim = shape.head_dim + -shape.head_dim % LANES
    size_bytes = (slots + -slots % LANES) * shape.kv_heads * 2 * dim * np.dtype(dtype).itemsize
    memory = np.frombuffer(_map(size_bytes), np.uint8)
    return _native.Cache(memory, dtype == "float16", slots, shape.kv_heads, shape.head_dim, dim)


def state_cache(shape: StateShape, states: int, slots: int) -> _native.Memory:
    memory = _native.Memory(states, slots, *shape)
    memory.place(np.frombuffer(_map(4 * memory.floats), np.float32))
    return memory
