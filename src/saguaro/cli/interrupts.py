"""Keeps Ctrl-C from being lost.

If it arrives while a finaliser runs, as one does after each import, Python prints the exception and carries on.
"""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator

# Sent at once, the signal would be handled inside the hook, and be lost again.
_DELAY_S = 0.01


@contextlib.contextmanager
def repeating_lost_interrupts() -> Iterator[None]:
    usual = sys.unraisablehook

    def on_ignored(ignored: "sys.UnraisableHookArgs") -> None:
        if issubclass(ignored.exc_type, KeyboardInterrupt):
            threading.Timer(_DELAY_S, os.kill, (os.getpid(), signal.SIGINT)).start()
        else:
            usual(ignored)

    sys.unraisablehook = on_ignored
    try:
        yield
    finally:
        sys.unraisablehook = usual
