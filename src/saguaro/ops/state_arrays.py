"""Hidden states between passes. Like logits they are the back end's own arrays, so on a GPU they stay on the device.

The target's are kept and sent as *halves*: the upper halves of float32 numbers, which is bfloat16. Heads are trained
on that, and some states overflow float16.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from saguaro.arrays import Floats, Ints
from saguaro.kv.batch import OwnArray
from saguaro.ops.cpu_memory import zeros

Halves = NDArray[np.uint16]
Rows = Sequence[int] | OwnArray  # or a numpy array, on any back end


class StateBytes(Protocol):
    """Halves on their way to a head: bytes, or something that makes those only if they have to leave the device."""

    def __len__(self) -> int: ...
    def __bytes__(self) -> bytes: ...


class StateArrays(Protocol):
    """What can be done with them, beside taking slices. Only `to_host` waits for a device."""

    def zeros(self, rows: int, width: int) -> OwnArray:
        """Of float32."""

    def zero_halves(self, rows: int, width: int) -> OwnArray: ...

    def take(self, table: OwnArray, rows: Rows) -> OwnArray:
        """A copy of those rows."""

    def put(self, table: OwnArray, rows: Rows, values: OwnArray) -> None: ...
    def join(self, parts: Sequence[OwnArray]) -> OwnArray:
        """Their rows, end to end."""

    def to_halves(self, states: OwnArray) -> OwnArray: ...
    def from_halves(self, halves: OwnArray) -> OwnArray: ...
    def to_bytes(self, halves: OwnArray, groups: Sequence[Sequence[int]]) -> Sequence[StateBytes]:
        """A copy of each group of rows."""

    def from_bytes(self, data: StateBytes, width: int) -> OwnArray:
        """The halves that any back end has made those bytes of."""

    def from_host(self, array: NDArray[Any]) -> OwnArray: ...
    def to_host(self, *arrays: OwnArray) -> Sequence[NDArray[Any]]:
        """For matrices of float32 or int64 with the same rows, in one copy."""

    def products(self, table: OwnArray, rows: OwnArray, states: OwnArray) -> OwnArray:
        """The product of each state with its own rows of the table. `rows` and the result are [states, count]."""


class HostStateArrays:
    """With numpy."""

    def zeros(self, rows: int, width: int) -> Floats:
        return np.zeros((rows, width), np.float32)

    def zero_halves(self, rows: int, width: int) -> Halves:
        return zeros(rows * width * np.uint16().nbytes).view(np.uint16).reshape(rows, width)

    def take(self, table: NDArray[Any], rows: Rows) -> NDArray[Any]:
        return table[np.asarray(rows, np.int64)]

    def put(self, table: NDArray[Any], rows: Rows, values: NDArray[Any]) -> None:
        table[np.asarray(rows, np.int64)] = values

    def join(self, parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
        return np.concatenate(parts)

    def to_halves(self, states: Floats) -> Halves:
        rounded = states.view(np.uint32) + np.uint32(0x8000)
        return (rounded >> 16).astype(np.uint16)

    def from_halves(self, halves: Halves) -> Floats:
        return (halves.astype(np.uint32) << 16).view(np.float32)

    def to_bytes(self, halves: Halves, groups: Sequence[Sequence[int]]) -> list[bytes]:
        return [self.take(halves, rows).tobytes() for rows in groups]

    def from_bytes(self, data: StateBytes, width: int) -> Halves:
        return np.frombuffer(bytes(data), np.uint16).reshape(-1, width)

    def from_host(self, array: NDArray[Any]) -> NDArray[Any]:
        return array

    def to_host(self, *arrays: NDArray[Any]) -> Sequence[NDArray[Any]]:
        return arrays

    def products(self, table: Floats, rows: Ints, states: Floats) -> Floats:
        return np.stack([table[own] @ state for own, state in zip(rows, states, strict=True)])
