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


def on_device(array: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    return array if isinstance(array, Tensor) else upload(array, device)


def download(tensor: Tensor) -> NDArray[Any]:
    return tensor.to("cpu", copy=True).numpy()


class Marker:
    """A point in the work that has been queued for a device."""

    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def is_passed(self) -> bool:
        """It never waits."""
        return self._event is None or bool(self._event.query())

    def for_this_stream(self, tensor: Tensor) -> Tensor:
        """Lets the current stream read a tensor that was written before this point, perhaps on another stream.

        That stream waits for the point, and the host does not. The memory is not used again before it has read it.
        """
        if self._event is not None:
            stream = torch.cuda.current_stream(tensor.device)
            stream.wait_event(self._event)
            tensor.record_stream(stream)
        return tensor
