"""Typed messages over a link that may stall or break."""

import contextlib
import selectors
import socket
import struct
import time
from typing import Any, Protocol

import msgspec

from saguaro.transport.messages import FromSpeculator, ToSpeculator

_LENGTH = struct.Struct("<I")
# A round's hidden states should fit in one write. Any rest would wait for the engine's next call, and the head with it.
_BUFFER_BYTES = 2 << 20


class ChannelClosed(Exception):
    """The other side is gone."""


def decode(decoder: msgspec.msgpack.Decoder[Any], frame: bytes | bytearray) -> Any:
    try:
        return decoder.decode(frame)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ChannelClosed(f"protocol error: a malformed message ({error!s:.200})") from None


class Channel(Protocol):
    """The engine's end of a link to a speculator."""

    def send(self, message: ToSpeculator) -> None:
        """Never blocks: what the other side has no room for goes out during later calls."""

    def receive(self, timeout_s: float | None) -> FromSpeculator | None:
        """The next message, or None once the time is up."""

    def close(self) -> None: ...


class WorkerChannel(Protocol):
    """The speculator's end of that link, with the same rules."""

    def send(self, message: FromSpeculator) -> None: ...

    def receive(self, timeout_s: float | None) -> ToSpeculator | None: ...

    def close(self) -> None: ...


class SocketChannel:
    """Length-prefixed MessagePack on a stream socket, read and written by the calling thread alone.

    It serves as either end. Its messages have whatever type it was last told to `expect`.
    """

    def __init__(self, link: socket.socket, incoming: Any) -> None:
        link.setblocking(False)
        link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        self._link = link
        self.expect(incoming)
        self._last_read = memoryview(bytearray(_BUFFER_BYTES))
        self._unread = bytearray()
        self._unsent = bytearray()
        # Unlike select, poll takes any descriptor, and unlike epoll it needs none of its own.
        self._selector = selectors.PollSelector()
        self._selector.register(link, selectors.EVENT_READ)

    def expect(self, incoming: Any) -> None:
        """Sets the type of the messages to come."""
        self._decoder = msgspec.msgpack.Decoder(incoming)

    def send(self, message: object) -> None:
        body = msgspec.msgpack.encode(message)
        self._unsent += _LENGTH.pack(len(body)) + body
        self._flush()

    def receive(self, timeout_s: float | None) -> Any:
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        while (body := self._take()) is None:
            self._flush()
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if self._unsent else 0)
            self._selector.modify(self._link, events)
            if not self._selector.select(None if deadline is None else deadline - time.monotonic()):
                return None
            self._read()
        return decode(self._decoder, body)

    def close(self) -> None:
        self._link.close()

    def _take(self) -> bytearray | None:
        if len(self._unread) < _LENGTH.size:
            return None
        end = _LENGTH.size + _LENGTH.unpack_from(self._unread)[0]
        if len(self._unread) < end:
            return None
        body = self._unread[_LENGTH.size : end]
        del self._unread[:end]
        return body

    def _read(self) -> None:
        try:
            count = self._link.recv_into(self._last_read)
        except BlockingIOError:
            return
        except OSError:
            count = 0
        if not count:
            raise ChannelClosed("the connection was closed")
        self._unread += self._last_read[:count]

    def _flush(self) -> None:
        # A broken link shows at the next read, after the other side's last words.
        with contextlib.suppress(OSError):
            while self._unsent:
                del self._unsent[: self._link.send(self._unsent)]
