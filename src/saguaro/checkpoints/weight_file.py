"""A file that holds a whole model in the layout of the CPU kernels, to be mapped into memory.

It has the arrays, each at a multiple of 64 bytes, then an index in JSON, then a trailer. The index comes last so
that a model can be written as it is converted, whatever its size.
"""

import math
import mmap
import os
import struct
import threading
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from saguaro.arrays import Floats
from saguaro.ops.blocks import Encoding
from saguaro.ops.cpu_memory import HUGE_PAGE_BYTES, Packed, ask_for_huge_pages

# Raise it with any change to the bytes that a model is converted to.
VERSION = 3
_ALIGNMENT = 64
# The index's length, the checksum of all that comes before the trailer, and the version.
_TRAILER = struct.Struct("<QQQ")


class _Array(NamedTuple):
    start: int
    shape: tuple[int, ...]


class _Matrix(NamedTuple):
    encoding: Encoding
    outputs: int
    inputs: int
    panels: _Array
    bias: _Array | None
    channel_scales: _Array | None
    order: _Array | None


class Index(msgspec.Struct):
    model: str  # for people
    precision: str
    source: str  # changes with anything that the arrays were made from
    numbers: dict[str, _Array] = {}
    matrices: dict[str, list[_Matrix]] = {}


class Writer:
    """Several threads may add arrays at once."""

    def __init__(self, file: BinaryIO, index: Index) -> None:
        self._file = file
        self._index = index
        self._lock = threading.Lock()
        self._checksum = xxhash.xxh3_64()
        self._size = 0
        self._unwritten = bytearray()

    def add_numbers(self, key: str, numbers: Floats) -> None:
        self._index.numbers[key] = self._add(numbers)

    def add_matrices(self, key: str, matrices: list[Packed]) -> None:
        self._index.matrices[key] = [
            _Matrix(
                encoding,
                outputs,
                inputs,
                self._add(panels),
                *(None if own is None else self._add(own) for own in others),
            )
            for encoding, outputs, inputs, panels, *others in matrices
        ]

    def finish(self) -> None:
        index = msgspec.json.encode(self._index)
        self._append(memoryview(index))
        self._file.write(self._unwritten + _TRAILER.pack(len(index), self._checksum.intdigest(), VERSION))

    def _add(self, array: NDArray[Any]) -> _Array:
        with self._lock:
            start = self._size
            self._append(np.ascontiguousarray(array).data.cast("B"))
            self._append(memoryview(bytes(-self._size % _ALIGNMENT)))
        return _Array(start, array.shape)

    def _append(self, data: memoryview) -> None:
        """Writes whole huge pages. Linux then caches the file in such pages, which the kernels read faster."""
        self._checksum.update(data)
        self._size += len(data)
        while data:
            free_bytes = HUGE_PAGE_BYTES - len(self._unwritten)
            self._unwritten += data[:free_bytes]
            data = data[free_bytes:]
            if len(self._unwritten) == HUGE_PAGE_BYTES:
                self._file.write(self._unwritten)
                self._unwritten.clear()


class WeightFile:
    """Its arrays stay valid if the file is deleted, or replaced by a rename."""

    def __init__(self, path: Path) -> None:
        """Raises OSError or ValueError unless the file has this version's index."""
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size < _TRAILER.size:
                raise ValueError("truncated")
            self._memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        ask_for_huge_pages(self._memory)
        self._end = len(self._memory) - _TRAILER.size
        length, checksum, version = _TRAILER.unpack_from(self._memory, self._end)
        self._checksum: int = checksum
        if version != VERSION or length > self._end:
            raise ValueError("another version")
        try:
            self.index = msgspec.json.decode(self._memory[self._end - length : self._end], type=Index)
        except msgspec.DecodeError as error:
            raise ValueError(error) from None

    def is_intact(self) -> bool:
        """It reads the whole file, which the first pass would have to do anyway."""
        return xxhash.xxh3_64_intdigest(memoryview(self._memory)[: self._end]) == self._checksum

    def numbers(self, key: str) -> Floats:
        return self._array(self.index.numbers[key], np.float32)

    def matrices(self, key: str) -> list[Packed]:
        return [self._packed(matrix) for matrix in self.index.matrices[key]]

    def _packed(self, matrix: _Matrix) -> Packed:
        others = ((matrix.bias, np.float32), (matrix.channel_scales, np.float32), (matrix.order, np.int32))
        arrays = (None if own is None else self._array(own, dtype) for own, dtype in others)
        return Packed(matrix.encoding, matrix.outputs, matrix.inputs, self._array(matrix.panels, np.uint8), *arrays)

    def _array(self, array: _Array, dtype: type) -> NDArray[Any]:
        return np.frombuffer(self._memory, dtype, math.prod(array.shape), array.start).reshape(array.shape)
