"""Runs an application on uvicorn, until a signal has drained it or the engine has died."""

import asyncio
import logging
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import uvicorn
from fastapi import FastAPI

from saguaro.codec import limits
from saguaro.errors import OptionError
from saguaro.server.connections import Connection, OncePerMinute

logger = logging.getLogger(__name__)

# A pass asks for Python's lock after each of its hundreds of kernels, and waits this long whenever a request's thread
# has it. Python's own 5 ms would add up to a second.
_SWITCH_INTERVAL_S = 1e-4


def bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use is known at once. Nothing is accepted yet."""
    try:
        family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        listener = socket.socket(family, kind, protocol)
    except (OSError, UnicodeError) as error:
        raise OptionError(f"cannot listen on {host}: {error}") from None
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise OptionError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    return listener


@contextmanager
def _sharing_the_process() -> Iterator[None]:
    with ExitStack() as undo:
        undo.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        quiet = OncePerMinute()
        for noisy in map(logging.getLogger, ("asyncio", "uvicorn.error")):
            noisy.addFilter(quiet)
            undo.callback(noisy.removeFilter, quiet)
        yield


class Server:
    """Subclasses have the models."""

    def __init__(self, app: FastAPI, served: str) -> None:
        self._served = served
        config = uvicorn.Config(
            app,
            http=Connection,
            ws="none",
            lifespan="off",
            log_level="warning",
            timeout_graceful_shutdown=limits.DRAIN_S,
            timeout_keep_alive=75,
        )
        self._uvicorn = uvicorn.Server(config)

    def stop(self, *signalled: object) -> None:
        self._uvicorn.should_exit = True

    def run_on(self, listener: socket.socket) -> None:
        if threading.current_thread() is threading.main_thread():
            # Having drained, uvicorn sends the signal again. By default that would skip our own clean-up.
            signal.signal(signal.SIGTERM, self.stop)
        with _sharing_the_process(), closing(self):
            if listener.family != socket.AF_UNIX:
                self._listen(listener)
            asyncio.run(self._serve(listener))

    def close(self) -> None:
        """Called once the requests have drained."""

    async def _serve(self, listener: socket.socket) -> None:
        await self._uvicorn.serve([listener])

    def _listen(self, listener: socket.socket) -> None:
        host, port = listener.getsockname()[:2]
        try:
            listener.listen()
        except OSError as error:
            raise OptionError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
        logger.info("Serving %s on http://%s:%d", self._served, f"[{host}]" if ":" in host else host, port)
