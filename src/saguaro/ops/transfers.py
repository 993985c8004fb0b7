"""Copies between the host and a device. A round's waits for the device are its calls of `download`."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def staged(array: NDArray[Any], device: torch.device) -> Tensor:
    """A copy from ordinary memory may first wait for the device. One from pinned memory never does."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    return staged(array, device).to(device, non_blocking=True)


def download(tensor: Tensor) -> NDArray[Any]:
    return tensor.to("cpu", copy=True).numpy()


class Marker:
    """A point in the work that has been queued for a device."""

    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def is_passed(self) -> bool:
        """It never waits."""
        return self._event is None or bool(self._event.query())
