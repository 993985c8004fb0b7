"""Runs one slow call of a start in a thread, beside the rest."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

_Result = TypeVar("_Result")

# Ctrl-C can strike the main thread while it holds one of Python's own locks, such as that of `logging`. A thread that
# needs the lock then never ends, so it is waited for only this long. An executor would wait for ever.
PATIENCE_S = 5.0


@contextmanager
def in_background(call: Callable[[], _Result]) -> Iterator[Future[_Result]]:
    future: Future[_Result] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:  # whoever asks for the result gets it
            future.set_exception(error)

    thread = threading.Thread(target=run, name="background", daemon=True)
    thread.start()
    try:
        yield future
    finally:
        thread.join(PATIENCE_S)
