"""Lets slow work in a thread stop once nobody waits for it any more."""

import threading
from contextvars import ContextVar

# Whoever starts the work sets this in its context.
abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)


class Cancelled(BaseException):
    """Not an Exception, so that no handler of errors takes it for one."""


def checkpoint() -> None:
    event = abandoned.get()
    if event is not None and event.is_set():
        raise Cancelled
