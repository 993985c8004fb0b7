"""Runs a job for as long as its client is there, and sends the reply whole or as server-sent events."""

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Any

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from saguaro.server import limits
from saguaro.server.pump import Job, Pump, Update
from saguaro.server.refusal import Json, Refusal
from saguaro.server.replies import Reply

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Delivery(Response):
    def __init__(self, reply: Reply, pump: Pump) -> None:
        super().__init__()
        self._reply, self._pump = reply, pump

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        job = Job(self._reply.sequences, self._reply.streams)
        self._pump.submit(job)
        delivering = asyncio.create_task(
            self._stream(job, send) if job.streams else self._whole(job, scope, receive, send)
        )
        leaving = asyncio.ensure_future(receive())  # the body has been read, so only a disconnect can come
        try:
            await asyncio.wait([delivering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if delivering.done():
                delivering.result()
        except TimeoutError:
            pass  # the client has stopped reading
        finally:
            delivering.cancel()
            leaving.cancel()
            self._pump.release(job)

    async def _whole(self, job: Job, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            updates = [update async for update in _updates(job)]
            response = await asyncio.to_thread(lambda: Json(self._reply.whole(updates)))
        except Refusal as refusal:
            response = refusal.response()
        await asyncio.wait_for(response(scope, receive, send), limits.STALL_S)

    async def _stream(self, job: Job, send: Send) -> None:
        async def write(events: list[Any], more: bool = True) -> None:
            lines = (event if isinstance(event, str) else json.dumps(event, separators=(",", ":")) for event in events)
            body = "".join(f"data: {line}\n\n" for line in lines).encode()
            message: Message = {"type": "http.response.body", "body": body, "more_body": more}
            async with asyncio.timeout(limits.STALL_S):
                await send(message)

        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        try:
            async for update in _updates(job):
                await write(list(self._reply.chunks(update)))
        except Refusal as refusal:
            await write([refusal.body])
        await write(["[DONE]"], more=False)


async def _updates(job: Job) -> AsyncIterator[Update]:
    unfinished = len(job.sequences)
    while unfinished:
        news = await job.updates.get()
        if isinstance(news, Refusal):
            raise news
        unfinished -= news.finished
        yield news
