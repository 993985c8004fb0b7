"""Passes one request on to its model's worker, and the reply back as it comes."""

import asyncio
import contextlib
from contextlib import AbstractAsyncContextManager

import httpx
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from saguaro.codec import limits
from saguaro.codec.refusal import Refusal
from saguaro.server.hosting.worker import Worker

# The front's own server writes these.
_OWN_HEADERS = (b"date", b"server", b"connection", b"transfer-encoding")


class Proxy(Response):
    def __init__(self, using: AbstractAsyncContextManager[Worker], body: bytes) -> None:
        super().__init__()
        self._using = using
        self._body = body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def client_leaves() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        passing = asyncio.create_task(self._pass_on(scope, send))
        leaving = asyncio.create_task(client_leaves())
        try:
            await asyncio.wait([passing, leaving], return_when=asyncio.FIRST_COMPLETED)
            if passing.done():
                passing.result()
        finally:
            # That closes the connection to the worker, which then aborts the request.
            passing.cancel()
            leaving.cancel()

    async def _pass_on(self, scope: Scope, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(limits.STALL_S):
                await send(message)

        async with self._using as worker:
            request = worker.http.build_request(scope["method"], scope["path"], content=self._body)
            try:
                reply = await worker.http.send(request, stream=True)
            except httpx.HTTPError:
                reason = f"the process of the model {worker.model.name!r} has died; the next request loads it again"
                raise Refusal(502, reason) from None
            scope["state"]["is_passed_on"] = True
            headers = [(name.lower(), value) for name, value in reply.headers.raw if name.lower() not in _OWN_HEADERS]
            # If either side fails now, the reply stays unfinished, which tells the client that it is not whole.
            async with contextlib.aclosing(reply):
                with contextlib.suppress(httpx.HTTPError, TimeoutError):
                    await send_in_time({"type": "http.response.start", "status": reply.status_code, "headers": headers})
                    async for piece in reply.aiter_raw():
                        await send_in_time({"type": "http.response.body", "body": piece, "more_body": True})
                    await send_in_time({"type": "http.response.body"})
