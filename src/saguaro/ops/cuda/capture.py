"""Captures CUDA graphs, and keeps the rest of the process away from the GPUs meanwhile.

A capture fails if any thread frees device memory or waits for the device meanwhile. The garbage collector may do the
first at any moment, and a draft's thread does both.
"""

import gc
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch

Key = TypeVar("Key")
Work = Callable[[], None]
# Takes work that only the host can do. While a graph is captured, it ends that graph and begins another.
OutsideGraph = Callable[[Work], None]


def at_once(work: Work) -> None:
    work()


class CaptureGate:
    """Any number of threads may work, or else one may capture."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._workers = 0
        self._is_closed = False

    @contextmanager
    def working(self) -> Iterator[None]:
        """It must not be entered twice by one thread."""
        with self._changed:
            self._changed.wait_for(lambda: not self._is_closed)
            self._workers += 1
        try:
            yield
        finally:
            with self._changed:
                self._workers -= 1
                self._changed.notify_all()

    @contextmanager
    def capturing(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._is_closed)
            self._is_closed = True
        was_collecting = gc.isenabled()
        try:
            with self._changed:
                self._changed.wait_for(lambda: not self._workers)
            gc.collect()
            gc.disable()
            yield
        finally:
            if was_collecting:
                gc.enable()
            with self._changed:
                self._is_closed = False
                self._changed.notify_all()


# The CUDA runtime belongs to the whole process, so all engines in it share this.
GATE = CaptureGate()
# Without a GPU the kernels run in Triton's interpreter, which keeps its state in globals: one thread at a time.
_INTERPRETER = threading.RLock()


def made_current(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the current device, wherever the tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else _INTERPRETER


@contextmanager
def working_on(device: torch.device) -> Iterator[None]:
    with GATE.working(), made_current(device):
        yield


class _Piecewise:
    """Graphs, with the host's work between them. They share a pool, so tensors live on from one to the next."""

    def __init__(self, device: torch.device, pool: Any) -> None:
        self._device = device
        self._pool = pool
        self._steps: list[Work] = []

    def capture(self, work: Callable[[OutsideGraph], None]) -> None:
        self._begin()
        try:
            work(self._interrupt)
        finally:
            self._graph.capture_end()

    def replay(self) -> None:
        for step in self._steps:
            step()

    def _begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._steps.append(self._graph.replay)
        self._graph.capture_begin(self._pool, capture_error_mode="thread_local")

    def _interrupt(self, work: Work) -> None:
        # A graph must not be empty, as it would be where a pass starts on the host.
        if len(self._steps) == 1:
            torch.zeros(1, device=self._device)
        self._graph.capture_end()
        self._steps.append(work)
        self._begin()


def capture_all(
    works: Mapping[Key, Callable[[OutsideGraph], None]], device: torch.device, prepare: Callable[[Key], None]
) -> dict[Key, Work]:
    """Each work as the replay of a graph; without a GPU, as it is. `prepare` makes a work's inputs safe to run on.

    Call it inside `GATE.capturing`, at the start: compiling a kernel in mid-round would miss a deadline.
    """
    if device.type != "cuda" or not works:
        return {key: partial(work, at_once) for key, work in works.items()}
    stream, pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
    torch.cuda.synchronize(device)
    replays: dict[Key, Work] = {}
    for key, work in works.items():
        graphs = _Piecewise(device, pool)
        with torch.cuda.stream(stream):
            prepare(key)
            work(at_once)  # this run compiles the kernels
            torch.cuda.synchronize(device)
            torch.cuda.empty_cache()
            graphs.capture(work)
        replays[key] = graphs.replay
    torch.cuda.synchronize(device)
    return replays
