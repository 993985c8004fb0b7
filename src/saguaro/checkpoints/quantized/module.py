"""What the readers share: the tensors of one quantised matrix, and the entry that stands for them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from saguaro.arrays import Bytes, Floats, Ints
from saguaro.checkpoints.entries import Entry
from saguaro.checkpoints.number_types import NumberType
from saguaro.errors import ModelError
from saguaro.ops.blocks import PIECE, Encoding, Number, QuantizedBlocks, as_floats

FLOATS = ("F32", "F16", "BF16")
# A type that numpy lacks is read as its bits.
_DTYPES = {"F32": "f4", "F16": "f2", "BF16": "u2", "I64": "i8", "I32": "i4", "I8": "i1", "U8": "u1"}
_DTYPES |= {"F8_E4M3": "u1", "F8_E8M0": "u1"}


@dataclass(frozen=True, kw_only=True)
class Joined(Entry):
    """A matrix, or a stack of them, that is put together from several tensors as its rows are read."""

    read_rows: Callable[[Ints], QuantizedBlocks] = field(compare=False)

    def read(self, rows: Ints, width: int) -> QuantizedBlocks:
        return self.read_rows(rows)


@dataclass
class Module:
    """The tensors whose names start alike, such as those of one linear layer."""

    prefix: str
    entries: Mapping[str, Entry]
    used: list[str] = field(default_factory=list)  # the keys that a reader has taken

    def has(self, suffix: str, *types: str) -> bool:
        entry = self.entries.get(self.prefix + suffix)
        return entry is not None and (not types or entry.type.name in types)

    def take(self, suffix: str, *types: str, dimensions: int | None = None) -> Entry:
        key = self.prefix + suffix
        if (entry := self.entries.get(key)) is None:
            raise ModelError(f"the weights lack the tensor {key}, which its quantised matrix needs")
        if entry.type.name not in types:
            raise ModelError(f"{key} has the type {entry.type.name}, and only {' or '.join(types)} is supported there")
        self.require(0 not in entry.shape and dimensions in (None, len(entry.shape)))
        self.used.append(key)
        return entry

    def require(self, shapes_agree: bool) -> None:
        if not shapes_agree:
            shapes = {key: entry.shape for key, entry in self.entries.items() if key.startswith(self.prefix)}
            raise ModelError(f"these quantised tensors are not in a layout that is supported: {shapes}")

    def group_size(self, inputs: int, groups: int, declared: int = 0) -> int:
        """The config's size, unless this matrix has another. The last group may be short."""
        if groups == 1:
            return inputs + -inputs % PIECE
        even = inputs // groups if inputs % groups == 0 else 0
        power_of_two = 2 ** math.ceil(math.log2(inputs / groups))
        sizes = [size for size in (declared, even, power_of_two) if size >= 1 and math.ceil(inputs / size) == groups]
        self.require(bool(sizes))
        check_group_size(sizes[0])
        return sizes[0]

    def joined(
        self, name: str, shape: tuple[int, ...], encoding: Encoding, read_rows: Callable[[Ints], QuantizedBlocks]
    ) -> Joined:
        first = self.entries[self.used[0]]
        return Joined(first.path, shape, NumberType(name, 1, 0, encoding), first.start, read_rows=read_rows)


def check_group_size(size: int) -> None:
    if size % PIECE:
        raise ModelError(f"it is quantised in groups of {size}, and only multiples of {PIECE} are supported")


def rows_of(entry: Entry, rows: Ints) -> NDArray[Any]:
    """As [rows, last dimension]. All other dimensions count as rows."""
    dtype = np.dtype(_DTYPES[entry.type.name])
    return entry.byte_rows(rows, math.prod(entry.shape[-1:]) * dtype.itemsize).view(dtype)


def whole(entry: Entry) -> NDArray[Any]:
    return rows_of(entry, np.arange(math.prod(entry.shape[:-1]))).reshape(entry.shape)


def number_of(entry: Entry) -> Number:
    return entry.type.encoding.number


def floats(entry: Entry) -> Floats:
    if entry.type.name in FLOATS:
        return as_floats(whole(entry), number_of(entry))
    # A byte is an exponent.
    return cast(Floats, np.ldexp(np.float32(1), whole(entry).astype(np.int32) - 127))


def fields(words: NDArray[Any], bits: int) -> Bytes:
    """Unpacks the last dimension. The first field of a word is in its lowest bits."""
    packed = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return packed
    return np.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:-1], -1)


def in_groups(encoding: Encoding, codes: Bytes, scales: NDArray[Any], zero_points: Bytes | None) -> QuantizedBlocks:
    """From codes of [rows, inputs], and the rest as [rows, groups]."""
    inputs = codes.shape[1]
    padded = np.pad(codes, ((0, 0), (0, -inputs % encoding.block)))
    return replace(QuantizedBlocks.of(encoding, padded, [scales]), inputs=inputs, zero_points=zero_points)


def order_of(module: Module, group_indices: Entry, group_size: int, is_expected: bool) -> Ints | None:
    """The inputs group by group, given each one's group. None if they are in that order and no other is expected."""
    groups = whole(group_indices)
    order = groups.argsort(kind="stable")
    in_order = np.arange(len(groups)) // group_size
    if not np.array_equal(groups[order], in_order):
        raise ModelError(f"{module.used[-1]} has groups of unequal size, which is not supported")
    return order if is_expected or not np.array_equal(groups, in_order) else None
