"""What is checked before a body is parsed: who asks, and how much they send."""

import asyncio
import hmac
import re

import numpy as np
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from saguaro.server import limits
from saguaro.server.refusal import Refusal

# These hold no text of any user's, and the page has to load before it can ask for the key.
_OPEN = re.compile(r"/(|health|metrics|openapi\.json|static(/\w[\w.-]*)+)")
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


class Gate:
    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app, self._api_key = app, api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        try:
            headers = Headers(scope=scope)
            if not _OPEN.fullmatch(scope["path"]):
                self._check_key(headers)
            if headers.get("content-encoding", "identity") != "identity":
                raise Refusal(415, "a compressed body (Content-Encoding) is not supported")
            unread: list[Message] = [{"type": "http.request", "body": await _body(receive)}]
        except Refusal as refusal:
            return await refusal.response(scope["path"])(scope, receive, send)

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        MutableHeaders(scope=scope)["content-type"] = "application/json"  # which curl -d does not say
        await self._app(scope, replay, send)

    def _check_key(self, headers: Headers) -> None:
        """OpenAI's clients send a bearer token, and Anthropic's a header of their own."""
        if self._api_key is None:
            return
        scheme, _, token = headers.get("authorization", "").partition(" ")
        keys = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        if not any(hmac.compare_digest(key.encode("latin-1").strip(), self._api_key.encode()) for key in keys):
            raise Refusal(401, "the API key is missing or wrong", code="invalid_api_key")


async def _body(receive: Receive) -> bytes:
    body, more = bytearray(), True
    while more:
        try:
            message = await asyncio.wait_for(receive(), limits.STALL_S)
        except TimeoutError:
            raise Refusal(408, f"the body stopped coming for {limits.STALL_S:g} s") from None
        body += message.get("body", b"")
        more = message.get("more_body", False)
        if len(body) > limits.BODY_BYTES:
            raise Refusal(413, f"the body is larger than {limits.BODY_BYTES >> 20} MiB")
    if _STEPS[np.frombuffer(_STRING.sub(b"", body), np.uint8)].cumsum(dtype=np.int32).max(initial=0) > limits.NESTING:
        raise Refusal(400, f"the body is nested more than {limits.NESTING} deep")
    return bytes(body)
