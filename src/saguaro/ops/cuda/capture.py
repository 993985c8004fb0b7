"""Keeps the rest of the process away from the GPUs while graphs are captured.

A capture fails if any thread frees device memory or waits for the device meanwhile. The garbage collector may do the
first at any moment, and a draft's thread does both.
"""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager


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
