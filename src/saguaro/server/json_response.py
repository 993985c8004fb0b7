"""Sends JSON over HTTP, and errors in the shape of their protocol."""

from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from saguaro.codec.refusal import Refusal, as_refusal
from saguaro.codec.replies import compact

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return compact(content).encode()


def error_response(refusal: Refusal, path: str) -> JsonResponse:
    """The path of a request tells its protocol."""
    if path.startswith("/v1/messages"):
        body = refusal.for_anthropic()
    elif path.startswith("/api/"):
        body = refusal.for_ollama()
    else:
        body = refusal.for_openai()
    return JsonResponse(body, refusal.status, _HEADERS.get(refusal.status))


async def refuse(request: Request, error: Exception) -> Response:
    """The handler of every error that a route raises."""
    if isinstance(error, HTTPException):
        refusal = Refusal(error.status_code, f"{error.detail}: {request.method} {request.scope['path']:.200}")
        response = error_response(refusal, request.scope["path"])
        response.headers.update(error.headers or {})
        return response
    return error_response(as_refusal(error), request.scope["path"])
