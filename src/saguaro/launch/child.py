"""Starts a module of this package as a child process that never outlives its parent.

The child is a fresh interpreter, so the parent's script is not imported again and needs no guard.
"""

import os
import socket
import subprocess
import sys
import threading
import time
import weakref
from typing import Any

from saguaro.transport.channel import ChannelClosed, SocketChannel

_WATCH_INTERVAL_S = 0.2


class ChildChannel(SocketChannel):
    """A channel to a child process, which ends when the channel is closed."""

    def __init__(self, module: str, incoming: Any) -> None:
        ours, theirs = socket.socketpair()
        super().__init__(ours, incoming)
        # It imports from wherever the parent does, which is how a user's classes reach it.
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno()), str(os.getpid())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # standard output is the parent's result
                env={**os.environ, "PYTHONPATH": path},
                # Ctrl-C then reaches the parent alone. And if the parent dies while the child is
                # stopped, the system hangs up on the orphaned group.
                process_group=0,
            )
        # Also runs if the channel is dropped, or is still open when the interpreter exits.
        self._end = weakref.finalize(self, _end, self.process, ours, os.getpid())

    def receive(self, timeout_s: float | None) -> Any:
        try:
            return super().receive(timeout_s)
        except ChannelClosed:
            raise ChannelClosed("its process died") from None

    def close(self) -> None:
        self._end()


def _end(process: subprocess.Popen[bytes], link: socket.socket, parent: int) -> None:
    link.close()
    if os.getpid() == parent:  # a fork of the parent must leave the child alone
        process.kill()
        process.wait()


def join_parent() -> SocketChannel:
    """The child's first call. From here on it exits when the parent does, whatever it is busy with."""
    descriptor, parent = map(int, sys.argv[1:3])

    def watch() -> None:
        # Polled, as that works on every system. Linux's death signal would also fire when the
        # thread that started the child ends.
        while os.getppid() == parent:
            time.sleep(_WATCH_INTERVAL_S)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    return SocketChannel(socket.socket(fileno=descriptor), Any)
