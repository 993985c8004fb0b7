"""Hidden states as tensors on the device. ops/state_arrays.py says what each method means."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from saguaro.ops.cuda.capture import working_on
from saguaro.ops.state_arrays import Rows, StateBytes
from saguaro.ops.transfers import Marker, download, upload


@dataclass(frozen=True)
class BytesOnDevice:
    """Some rows of a copy that nothing writes to any more, so any stream may read them once the copy is made."""

    copy: Tensor
    rows: slice
    made: Marker
    downloaded: Callable[[], NDArray[np.int16]]  # the whole copy, which is downloaded at most once

    def __len__(self) -> int:
        return self.copy[self.rows].nbytes

    def __bytes__(self) -> bytes:
        return self.downloaded()[self.rows].tobytes()


class DeviceStateArrays:
    def __init__(self, device: torch.device) -> None:
        self._device = torch.empty(0, device=device).device  # with its index, so that it equals a tensor's

    def zeros(self, rows: int, width: int) -> Tensor:
        with working_on(self._device):
            return torch.zeros(rows, width, device=self._device)

    def zero_halves(self, rows: int, width: int) -> Tensor:
        with working_on(self._device):
            return torch.zeros(rows, width, dtype=torch.bfloat16, device=self._device)

    def take(self, table: Tensor, rows: Rows) -> Tensor:
        with working_on(self._device):
            return table[self._index(rows)]

    def put(self, table: Tensor, rows: Rows, values: Tensor) -> None:
        if len(rows):
            with working_on(self._device):
                table[self._index(rows)] = values

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        with working_on(self._device):
            return torch.cat(list(parts))

    def to_halves(self, states: Tensor) -> Tensor:
        with working_on(self._device):
            return states.bfloat16()

    def from_halves(self, halves: Tensor) -> Tensor:
        with working_on(self._device):
            return halves.float()

    def to_bytes(self, halves: Tensor, groups: Sequence[Sequence[int]]) -> list[BytesOnDevice]:
        if not groups:
            return []
        with working_on(self._device):
            copy = halves[self._index([row for rows in groups for row in rows])]
            made = Marker(self._device)

        @functools.cache
        def downloaded() -> NDArray[np.int16]:
            with working_on(self._device):
                return download(made.for_this_stream(copy).view(torch.int16))

        bounds = [0, *itertools.accumulate(map(len, groups))]
        return [BytesOnDevice(copy, slice(*own), made, downloaded) for own in itertools.pairwise(bounds)]

    def from_bytes(self, data: StateBytes, width: int) -> Tensor:
        if isinstance(data, BytesOnDevice) and data.copy.device == self._device:
            with working_on(self._device):
                return data.made.for_this_stream(data.copy)[data.rows]
        return self.from_host(np.frombuffer(bytes(data), np.int16).reshape(-1, width)).view(torch.bfloat16)

    def from_host(self, array: NDArray[Any]) -> Tensor:
        with working_on(self._device):
            return upload(np.require(array, requirements="W"), self._device)  # torch takes no read-only array

    def to_host(self, *arrays: Tensor) -> list[NDArray[Any]]:
        with working_on(self._device):
            whole = download(torch.cat([array.double() for array in arrays], 1))
        parts = np.hsplit(whole, np.cumsum([array.shape[1] for array in arrays[:-1]]))
        types = [np.float32 if array.is_floating_point() else np.int64 for array in arrays]
        return [part.astype(own_type) for part, own_type in zip(parts, types, strict=True)]

    def products(self, table: Tensor, rows: Tensor, states: Tensor) -> Tensor:
        with working_on(self._device):
            return (table[rows] @ states[:, :, None])[:, :, 0]

    def _index(self, rows: Rows) -> Tensor:
        return rows if isinstance(rows, Tensor) else upload(np.array(rows, np.int64), self._device)
