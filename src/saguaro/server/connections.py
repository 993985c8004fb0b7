"""Keeps connections that say nothing from using up the process's open files."""

import asyncio
import logging
import resource
import socket
import time

from uvicorn.protocols.http.h11_impl import H11Protocol

from saguaro.codec import limits

# Left for the page's files, and for starting a new speculator.
_SPARE_FILES = 64
_QUIET_S = 60.0


class Connection(H11Protocol):
    """uvicorn itself waits for a request's headers without end."""

    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        link = transport.get_extra_info("socket")
        # Without this, a closed connection would wait for a reader that never reads.
        if hasattr(socket, "TCP_USER_TIMEOUT") and link.family != socket.AF_UNIX:
            timeout_ms = round(2000 * limits.STALL_S)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout_ms)
        self._watch_headers()
        max_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 < max_files < len(self.connections) + min(_SPARE_FILES, max_files // 2):
            self._drop_the_longest_silent()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._watch_headers()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_watching()
        super().connection_lost(exc)

    def _watch_headers(self) -> None:
        if self.cycle is not None and not self.cycle.response_complete:
            self._stop_watching()
        elif self._deadline is None:
            self._deadline = self.loop.call_later(limits.HEADERS_S, self.transport.close)

    def _stop_watching(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
            self._deadline = None

    def _drop_the_longest_silent(self) -> None:
        """An idle one goes first. If all others are at work, this one is dropped."""
        others = [one for one in self.connections if isinstance(one, Connection) and not one.transport.is_closing()]
        waiting = [one for one in others if one.cycle is None or one.cycle.response_complete]
        min(waiting, key=lambda one: one._deadline.when() if one._deadline else 0, default=self).transport.close()


class OncePerMinute(logging.Filter):
    """For what asyncio and uvicorn log about connections, which any client can make them repeat."""

    def __init__(self) -> None:
        super().__init__()
        self._logged_at: dict[tuple[str, int], float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.exc_info:
            _, error, _ = record.exc_info
            if not isinstance(error, OSError):
                return True  # a fault of ours
            record.msg = f"{str(record.msg).splitlines()[0]}: {error.strerror}"
            record.exc_info = None
        place, now = (record.pathname, record.lineno), time.monotonic()
        if now - self._logged_at.get(place, -_QUIET_S) < _QUIET_S:
            return False
        self._logged_at[place] = now
        return True
