"""A line for each request: its status, counts and times, and none of its text."""

import asyncio
import logging
import time
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from saguaro.codec.replies import Reply
from saguaro.server.preprocessing import CLIENT_LEFT

logger = logging.getLogger(__name__)

_POLLED = ("/health", "/metrics")


class RequestLog:
    def __init__(self, app: ASGIApp, is_on: bool) -> None:
        self._app = app
        self._is_on = is_on

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start_s = time.perf_counter()
        status = CLIENT_LEFT
        state = scope.setdefault("state", {})

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, noting)
        except asyncio.CancelledError:
            pass  # the server is being stopped by force, and uvicorn would print a traceback
        except Exception:
            status = 500
            raise
        finally:
            # The process of a model logs the requests that are passed on to it, with their figures.
            if self._is_on and not state.get("is_passed_on") and not (status < 400 and _is_poll(scope)):
                figures = _figures(state["reply"]) if "reply" in state else ""
                request = f"{scope['method']:.16} {quote(scope['path'][:100], errors='replace')}"
                logger.info("%s %d total_s=%.3f%s", request, status, time.perf_counter() - start_s, figures)


def _is_poll(scope: Scope) -> bool:
    """Monitors ask every few seconds, and so does our own page."""
    is_from_page = Headers(scope=scope).get("sec-fetch-site") == "same-origin"
    return scope["method"] == "GET" and (scope["path"] in _POLLED or is_from_page)


def _figures(reply: Reply) -> str:
    usage = reply.usage()
    first_token_s = min(request.stats.ttft_s for request in reply.requests)
    endings = sorted({sequence.finish_reason or "abort" for sequence in reply.sequences})
    return (
        f" first_token_s={first_token_s:.3f} prompt_tokens={usage.prompt} cached_tokens={usage.cached}"
        f" output_tokens={usage.output} finish={','.join(endings)}"
    )
