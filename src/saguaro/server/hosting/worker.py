"""The front's handle to a worker."""

import asyncio
import contextlib
import math
import ssl
import time
from pathlib import Path
from typing import Any

import httpcore  # noqa: F401  httpx would import it during the first load, and hold up the event loop
import httpx
import psutil

from saguaro.launch.child import ChildChannel
from saguaro.server.hosting.messages import Describe, Failed, FromWorker, Load, Needs, Ready
from saguaro.server.one_model import resident_bytes
from saguaro.transport.channel import ChannelClosed

POLL_S = 0.01
# A worker with no requests has this long to write out its prompt cache.
_STOP_S = 30.0
# httpx wants one, although a socket in a private folder needs no encryption.
_NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


class Child:
    def __init__(self, order: Load | Describe) -> None:
        self._channel = ChildChannel("saguaro.server.hosting.worker_process", FromWorker)
        self.process = self._channel.process
        self.send = self._channel.send
        self.send(order)

    async def receive(self) -> Any:
        try:
            while (message := self._channel.receive(0)) is None:
                await asyncio.sleep(POLL_S)
        except ChannelClosed:
            return Failed("its process died, perhaps for lack of memory; the server's log may have the cause")
        return message

    async def stop(self) -> None:
        self.process.terminate()
        deadline = time.monotonic() + _STOP_S
        while self.process.poll() is None and time.monotonic() < deadline:
            await asyncio.sleep(POLL_S)
        self.kill()

    def kill(self) -> None:
        self._channel.close()


class Worker:
    def __init__(self, load: Load) -> None:
        self.model = load.model
        self._load = load
        self._child: Child | None = None
        self.needs = Needs(0)  # once the front has granted them
        self.ready: Ready | None = None
        self.requests = 0  # in flight, with those that wait for it to load
        self.used_at = time.monotonic()
        self.keep_alive_s = math.inf
        # The worker closes a connection that has been idle, so none is used twice.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        transport = httpx.AsyncHTTPTransport(uds=load.socket, limits=limits, verify=_NO_TLS)
        self.http = httpx.AsyncClient(transport=transport, base_url="http://worker", timeout=None, trust_env=False)

    def start(self) -> Child:
        self._child = Child(self._load)
        return self._child

    @property
    def has_ended(self) -> bool:
        return self._child is not None and self._child.process.poll() is not None

    @property
    def idle_limit_s(self) -> float:
        """From now until it is due to leave."""
        return self.keep_alive_s - (0 if self.requests else time.monotonic() - self.used_at)

    def resident_bytes(self) -> int:
        if self._child is not None and not self.has_ended:
            with contextlib.suppress(psutil.Error):
                return resident_bytes(psutil.Process(self._child.process.pid))
        return 0

    async def stop(self) -> None:
        if self._child is not None:
            await self._child.stop()
        await self.http.aclose()
        Path(self._load.socket).unlink(missing_ok=True)

    def kill(self) -> None:
        if self._child is not None:
            self._child.kill()
