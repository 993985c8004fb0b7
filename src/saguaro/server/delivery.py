"""Runs a request for as long as its client is there, and sends the reply whole or as a stream."""

import asyncio
import time
from collections.abc import Iterable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from saguaro.codec import limits
from saguaro.codec.refusal import Refusal
from saguaro.codec.replies import Reply
from saguaro.engine.stepper import Update
from saguaro.server.async_engine import AsyncEngine, Submission
from saguaro.server.json_response import JsonResponse, error_response

_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


class Delivery(Response):
    def __init__(self, reply: Reply, async_engine: AsyncEngine) -> None:
        super().__init__()
        self._reply = reply
        self._async_engine = async_engine

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        submission = Submission(self._reply.sequences, self._reply.streams)
        self._async_engine.submit(submission)
        scope["state"]["reply"] = self._reply  # for the log
        delivering = asyncio.create_task(
            self._stream(submission, send) if submission.streams else self._whole(submission, scope, receive, send)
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
            self._async_engine.release(submission)

    async def _whole(self, submission: Submission, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            updates = [await submission.next_update() for _ in submission.sequences]
            response = await asyncio.to_thread(lambda: JsonResponse(self._reply.whole(updates)))
        except Refusal as refusal:
            response = error_response(refusal, scope["path"])
        await asyncio.wait_for(response(scope, receive, send), limits.STALL_S)

    async def _stream(self, submission: Submission, send: Send) -> None:
        reply = self._reply
        stream = _Stream(send)
        await stream.start(reply.STREAM_TYPE)
        await stream.write(reply.opening())
        unfinished = len(submission.sequences)
        try:
            while unfinished:
                try:
                    async with asyncio.timeout(stream.keep_alive_in_s):
                        update = await submission.next_update()
                except TimeoutError:
                    await stream.write([reply.keep_alive()])
                else:
                    unfinished -= update.finished
                    await stream.write(await self._frames(update))
            await stream.write(reply.closing(), more=False)
        except Refusal as refusal:
            await stream.write(reply.failure(refusal), more=False)

    async def _frames(self, update: Update) -> Iterable[str]:
        if self._reply.is_costly(update):
            return await asyncio.to_thread(lambda: list(self._reply.frames(update)))
        return self._reply.frames(update)


class _Stream:
    def __init__(self, send: Send) -> None:
        self._send = send
        self._written_at = time.monotonic()

    @property
    def keep_alive_in_s(self) -> float:
        """A stream is silent during a prefill, and while a call that is sent whole is being written."""
        return self._written_at + limits.KEEP_ALIVE_S - time.monotonic()

    async def start(self, media_type: str) -> None:
        headers = [(b"content-type", media_type.encode()), *_STREAM_HEADERS]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def write(self, frames: Iterable[str], more: bool = True) -> None:
        body = "".join(frames).encode()
        if body or not more:
            async with asyncio.timeout(limits.STALL_S):
                await self._send({"type": "http.response.body", "body": body, "more_body": more})
            self._written_at = time.monotonic()
