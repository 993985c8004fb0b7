"""Errors, in the shape that each protocol's clients know."""

from typing import Any

from saguaro.errors import PromptTooLong

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 413: "request_too_large", 500: "api_error"}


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


class Overflow(Refusal):
    """Agents and litellm know an overflow by the very words that OpenAI and Anthropic use for it."""

    def __init__(self, tokens: int | None, limit: int, cause: str, param: str | None = None) -> None:
        message = f"This model's maximum context length is {limit} tokens, but {cause}"
        super().__init__(400, message, param, "context_length_exceeded")
        self._tokens = tokens
        self._limit = limit

    def for_anthropic(self) -> dict[str, Any]:
        # One token of the context is needed for the reply.
        longest = self._limit - 1
        # A huge prompt is not counted to its end.
        size = f"more than {longest} tokens" if self._tokens is None else f"{self._tokens} tokens > {longest} maximum"
        return Refusal(400, f"prompt is too long: {size}").for_anthropic()


def as_refusal(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case PromptTooLong():
            return Overflow(error.tokens, error.limit, str(error))
    return Refusal(400, str(error))
