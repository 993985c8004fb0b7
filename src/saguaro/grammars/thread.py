"""A thread for one request's grammar, and a limit on how long others are kept waiting for it."""

import contextlib
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from saguaro.grammars.sandbox import STACK_BYTES

# The longest single wait.
PATIENCE_S = 0.05
# The part of the time that waiting for one thread may take: beside other requests, and without any.
_SHARE_IN_COMPANY, _SHARE_ALONE = 0.1, 0.8
# After a task that used the processor for this long, the thread gives way to the model's.
_SLOW_S = 0.02
_SLOW_NICENESS = 10
# A thread that has had nothing to do for this long ends. The next task starts another.
_IDLE_S = 0.1

# Whatever has compiled in the sandbox's stack has room to spare in this one.
_STACK_BYTES = STACK_BYTES + (2 << 20)
_setting_stack_size = threading.Lock()

_Result = TypeVar("_Result")


class GrammarThread:
    """Runs tasks in order. Waiting for them spends a credit, which comes back with time."""

    def __init__(self) -> None:
        self.is_alone = True  # nobody else is held up by a wait
        self._tasks: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._has_thread = False
        self._last: Future[Any] | None = None
        self._last_cost_s = 0.0
        self._credit_s = PATIENCE_S
        self._credited_at = time.perf_counter()

    def submit(self, task: Callable[[], _Result]) -> Future[_Result]:
        future: Future[_Result] = Future()
        with self._lock:
            self._tasks.put((task, future))
            if not self._has_thread:
                _start_thread(self._run)
                self._has_thread = True
        return future

    def wait(self, future: Future[Any]) -> bool:
        """Waits as long as the credit allows, and says whether the task is done."""
        if future.done():
            return True
        credit_s = self._refill()
        start_s = time.perf_counter()
        # Other requests are not held up for a task that is unlikely to be done in time.
        min_credit_s = 0 if self.is_alone else self._last_cost_s
        if credit_s > min_credit_s:
            wait([future], credit_s)
            self._credit_s -= min(credit_s, time.perf_counter() - start_s)
        return future.done()

    def attempt(self, task: Callable[[], _Result]) -> _Result | None:
        """For work that can be done without. It is not even begun unless it is likely to be done in time."""
        is_busy = self._last is not None and not self._last.done()
        if is_busy or self._refill() < min(self._last_cost_s, PATIENCE_S):
            return None
        future = self._last = self.submit(task)
        return future.result() if self.wait(future) else None

    def _refill(self) -> float:
        """Adds the credit that has built up since the last call, and returns all that there is."""
        now_s = time.perf_counter()
        share = _SHARE_ALONE if self.is_alone else _SHARE_IN_COMPANY
        self._credit_s = min(PATIENCE_S, self._credit_s + share * (now_s - self._credited_at))
        self._credited_at = now_s
        return self._credit_s

    def _run(self) -> None:
        while True:
            try:
                self._perform(*self._tasks.get(timeout=_IDLE_S))
            except queue.Empty:
                with self._lock:
                    if self._tasks.empty():
                        self._has_thread = False
                        return

    def _perform(self, task: Callable[[], Any], future: Future[Any]) -> None:
        if not future.set_running_or_notify_cancel():
            return
        start_s = time.thread_time()
        try:
            result = task()
        except BaseException as error:  # whoever asks for the result gets it
            future.set_exception(error)
            return
        self._last_cost_s = time.thread_time() - start_s
        if self._last_cost_s > _SLOW_S and not self.is_alone:
            _give_way()
        future.set_result(result)


def _start_thread(run: Callable[[], None]) -> None:
    with _setting_stack_size:
        usual_bytes = threading.stack_size(_STACK_BYTES)
        try:
            # Python must wait for it at exit: a daemon thread that returns from llguidance then would crash.
            threading.Thread(target=run, name="grammar", daemon=False).start()
        finally:
            threading.stack_size(usual_bytes)


def _give_way() -> None:
    """Only on Linux does a thread have a priority of its own."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), _SLOW_NICENESS)
