"""A GGUF file's metadata and its table of tensors.

The gguf package makes an array for each string, which takes many seconds for a large vocabulary, in
each process. It serves as this reader's oracle in the tests.
"""

import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

from saguaro.checkpoints.entries import Entry
from saguaro.checkpoints.files import first_bytes
from saguaro.checkpoints.number_types import gguf_type
from saguaro.errors import ModelError
from saguaro.json_types import Json, JsonObject
from saguaro.options import is_whole

MAGIC = b"GGUF"
# The `struct` code of each type of value, by its number in GGUF. The other two types are the string and the array.
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
# Far above any real file's. Without them a damaged count would read gigabytes of weights as metadata.
_MAX_BYTES = 128 << 20
_MAX_VALUES = 1 << 22  # in all arrays together
_MAX_NAMES = 1 << 16  # of keys, and of tensors
_MAX_DIMENSIONS = 8  # of a tensor, and of an array


class Header(NamedTuple):
    metadata: JsonObject
    entries: dict[str, Entry]


class _Reader:
    """Raises OverflowError for whatever passes the end of the data, or a limit."""

    def __init__(self, data: bytes | mmap.mmap) -> None:
        self._data = data
        self.at = len(MAGIC)
        self._end = min(len(data), _MAX_BYTES)
        self._values_left = _MAX_VALUES

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{count}{code}")
        self.at += layout.size
        if self.at > self._end:
            raise OverflowError
        return layout.unpack_from(self._data, self.at - layout.size)

    def count(self, code: str, most: int) -> int:
        count: int = self.numbers(code)[0]
        if count > most:
            raise OverflowError
        return count

    def string(self) -> str:
        start = self.at + _LENGTH.size
        self.at = start + _LENGTH.unpack_from(self._data, self.at)[0]
        if self.at > self._end:
            raise OverflowError
        return self._data[start : self.at].decode(errors="replace")

    def value(self, kind: int, depth: int = 0) -> Json:
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            return self.numbers(_SCALARS[kind])[0]
        if depth == _MAX_DIMENSIONS:
            raise OverflowError
        [kind] = self.numbers("I")
        count = self.count("Q", self._values_left)
        self._values_left -= count
        if kind in _SCALARS:
            return list(self.numbers(_SCALARS[kind], count))
        return [self.value(kind, depth + 1) for _ in range(count)]

    def shape(self) -> tuple[int, ...]:
        """A file has the innermost size first."""
        return self.numbers("Q", self.count("I", _MAX_DIMENSIONS))[::-1]


def read_header(path: Path) -> Header:
    if not first_bytes(path).startswith(MAGIC):
        raise ModelError(f"{path} is no GGUF file; fetch it again")
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        header = parse_header(path, data)
    if header is None:
        raise ModelError(f"{path} is truncated or damaged: its header claims more than it holds; fetch it again")
    return header


def parse_header(path: Path, data: bytes | mmap.mmap) -> Header | None:
    """From the start of a file. None if that holds no whole header."""
    read = _Reader(data)
    try:
        if (version := read.numbers("I")[0]) not in (2, 3):
            raise ModelError(f"{path} is GGUF of version {version} or big-endian; only versions 2 and 3 are read")
        tensors = read.count("Q", _MAX_NAMES)
        keys = read.count("Q", _MAX_NAMES)
        metadata = {read.string(): read.value(*read.numbers("I")) for _ in range(keys)}
        # Each tensor has a name, a shape, a type and an offset from the start of the data.
        table: list[tuple[Any, ...]] = [
            (read.string(), read.shape(), *read.numbers("I"), *read.numbers("Q")) for _ in range(tensors)
        ]
    except (struct.error, OverflowError, KeyError):
        return None
    if not is_whole(alignment := metadata.get("general.alignment", 32)) or alignment < 1:
        raise ModelError(f"{path} is damaged: general.alignment is no whole number above 0; fetch it again")
    start = read.at + -read.at % alignment
    return Header(metadata, {name: Entry(path, shape, gguf_type(kind), start + at) for name, shape, kind, at in table})
