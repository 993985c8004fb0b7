"""Parses and prepares each request in a thread, so that a costly one delays no other. It stops if its client goes."""

import asyncio
import contextvars
import threading
import typing
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi.routing import APIRoute
from starlette.requests import Request
from starlette.responses import Response

from saguaro import cancellation
from saguaro.codec import limits
from saguaro.server.parsing import parse_body

# The status that nginx gave to a request whose client has left. Only the log sees it.
CLIENT_LEFT = 499


class PreprocessingPool:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(limits.WORKERS, thread_name_prefix="request")
        self._working_bytes = 0
        self._finished = asyncio.Event()  # replaced each time that it is set

    async def run(self, work: Callable[[], Response], size_bytes: int) -> Response:
        """Work takes many times its body in memory, so large bodies take turns. Small ones pass them."""
        size_bytes = min(size_bytes, limits.BODY_BYTES)
        while self._working_bytes + size_bytes > limits.WORKING_BYTES:
            await self._finished.wait()
        self._working_bytes += size_bytes

        abandoned = threading.Event()
        context = contextvars.copy_context()
        context.run(cancellation.abandoned.set, abandoned)
        running = asyncio.get_running_loop().run_in_executor(self._threads, context.run, _unless_cancelled, work)
        running.add_done_callback(lambda done: self._release(done, size_bytes))
        try:
            # Its bytes are given back only once the thread has really stopped.
            return await asyncio.shield(running)
        finally:
            abandoned.set()

    def _release(self, done: "asyncio.Future[Response]", size_bytes: int) -> None:
        if not done.cancelled():
            done.exception()  # asyncio would log an error that nobody has asked for
        self._working_bytes -= size_bytes
        self._finished.set()
        self._finished = asyncio.Event()


def _unless_cancelled(work: Callable[[], Response]) -> Response:
    try:
        cancellation.checkpoint()
        return work()
    except cancellation.Cancelled:
        return Response(status_code=CLIENT_LEFT)


class PreprocessingRoute(APIRoute):
    """A route whose function takes a `body` runs in the pool. FastAPI would parse that on the event loop."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        model = typing.get_type_hints(self.endpoint).get("body")
        if model is None:
            return super().get_route_handler()

        async def handle(request: Request) -> Response:
            raw = await request.body()
            preprocessing_pool: PreprocessingPool = request.app.state.preprocessing_pool
            working = asyncio.create_task(
                preprocessing_pool.run(lambda: self.endpoint(parse_body(model, raw)), len(raw))
            )
            leaving = asyncio.ensure_future(request.receive())  # after the body, only a disconnect can come
            try:
                await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
                return working.result() if working.done() else Response(status_code=CLIENT_LEFT)
            finally:
                working.cancel()
                leaving.cancel()

        return handle
