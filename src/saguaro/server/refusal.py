"""Errors, in the shape that each protocol's clients know."""

from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from saguaro.errors import PromptTooLong
from saguaro.server.encoding import JsonResponse

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 413: "request_too_large", 500: "api_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Refusal(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param
        self.code = code

    def for_openai(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.message}}

    def for_ollama(self) -> dict[str, Any]:
        return {"error": self.message}

    def response(self, path: str) -> JsonResponse:
        """The path of a request tells its protocol."""
        if path.startswith("/v1/messages"):
            body = self.for_anthropic()
        elif path.startswith("/api/"):
            body = self.for_ollama()
        else:
            body = self.for_openai()
        return JsonResponse(body, self.status, _HEADERS.get(self.status))


class Overflow(Refusal):
    """Agents and litellm know an overflow by the very words that OpenAI and Anthropic use for it."""

    def __init__(self, tokens: int | None, limit: int, cause: str, param: str | None = None) -> None:
        message = f"This model's maximum context length is {limit} tokens, but {cause}"
        super().__init__(400, message, param, "context_length_exceeded")
        self._tokens = tokens
        self._limit = limit

    def for_anthropic(self) -> dict[str, Any]:
        # One token of the context is needed for the reply.
        most = self._limit - 1
        # A huge prompt is not counted to its end.
        size = f"more than {most} tokens" if self._tokens is None else f"{self._tokens} tokens > {most} maximum"
        return Refusal(400, f"prompt is too long: {size}").for_anthropic()


async def refuse(request: Request, error: Exception) -> Response:
    """The handler of every error that a route raises."""
    if isinstance(error, HTTPException):
        refusal = Refusal(error.status_code, f"{error.detail}: {request.method} {request.scope['path']:.200}")
        response = refusal.response(request.scope["path"])
        response.headers.update(error.headers or {})
        return response
    return as_refusal(error).response(request.scope["path"])


def as_refusal(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case PromptTooLong():
            return Overflow(error.tokens, error.limit, str(error))
    return Refusal(400, str(error))
