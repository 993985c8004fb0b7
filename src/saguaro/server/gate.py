"""What is checked before a body is parsed: who asks, from which site, and how much they send."""

import asyncio
import hmac
import ipaddress
import re
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from saguaro.codec import limits
from saguaro.codec.refusal import Refusal
from saguaro.server.json_response import error_response

# These hold no text of any user's, and the page has to load before it can ask for the key.
_OPEN = re.compile(r"/(|health|metrics|openapi\.json|static(/\w[\w.-]*)+)")
# A body of this size is let in however much the server holds.
_SMALL_BYTES = 64 << 10


class OriginCheck:
    """Keeps out the pages of other sites. Without this, any page that the user has open could send work here."""

    def __init__(self, app: ASGIApp, allowed: Collection[str], has_key: bool) -> None:
        self._app = app
        self._allowed = allowed
        self._has_key = has_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and not self._lets_in(scope):
            origin = Headers(scope=scope)["origin"]
            refusal = Refusal(403, f"pages from {origin:.200} may not use this server; see --allowed-origins")
            return await error_response(refusal, scope["path"])(scope, receive, send)
        await self._app(scope, receive, send)

    def _lets_in(self, scope: Scope) -> bool:
        headers = Headers(scope=scope)
        origin = headers.get("origin")
        if origin is None or origin in self._allowed or "*" in self._allowed:
            return True
        if scope["method"] == "OPTIONS" and "access-control-request-method" in headers:
            return False
        # A key is guard enough, and an origin such as app:// is a program on this machine.
        return self._has_key or not origin.startswith(("http", "null")) or _is_own_page(origin, headers, scope)


def _is_own_page(origin: str, headers: Headers, scope: Scope) -> bool:
    try:
        page = urlsplit(origin)
    except ValueError:
        return False
    if page.netloc != headers.get("host"):
        return False
    # A site can point its own name at 127.0.0.1 (DNS rebinding). A real page of ours has a local name there.
    reached_at, _ = scope["server"]
    return _is_local(page.hostname or "") or not _is_local(reached_at)


def _is_local(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


class Gate:
    def __init__(self, app: ASGIApp, api_key: str | None, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._app = app
        self._api_key = api_key
        self._held_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or _OPEN.fullmatch(scope["path"]):
            return await self._app(scope, receive, send)  # these never read a body
        body = bytearray()
        try:
            try:
                self._check_headers(Headers(scope=scope))
                is_whole = await self._read(receive, body)
            except Refusal as refusal:
                return await error_response(refusal, scope["path"])(scope, receive, send)
            if is_whole:
                await self._app(scope, _replaying(body, receive), send)
        finally:
            self._held_bytes -= len(body)

    def _check_headers(self, headers: Headers) -> None:
        if not self._has_key(headers):
            raise Refusal(401, "the API key is missing or wrong", code="invalid_api_key")
        if headers.get("content-encoding", "identity") != "identity":
            raise Refusal(415, "a compressed body (Content-Encoding) is not supported")
        self._check_size(int(headers.get("content-length", 0)))

    def _has_key(self, headers: Headers) -> bool:
        """OpenAI's clients send a bearer token, and Anthropic's a header of their own."""
        if self._api_key is None:
            return True
        scheme, _, token = headers.get("authorization", "").partition(" ")
        keys = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        return any(hmac.compare_digest(key.encode("latin-1").strip(), self._api_key.encode()) for key in keys)

    async def _read(self, receive: Receive, body: bytearray) -> bool:
        """Says whether the client stayed to the end of its body."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + limits.BODY_S
        while True:
            try:
                async with asyncio.timeout_at(min(deadline, loop.time() + limits.STALL_S)):
                    message = await receive()
            except TimeoutError:
                raise Refusal(408, f"the body paused for {limits.STALL_S:g} s, or took {limits.BODY_S:g} s") from None
            piece = message.get("body", b"")
            body += piece
            self._held_bytes += len(piece)
            self._check_size(len(body))
            if len(body) > _SMALL_BYTES and self._held_bytes > limits.HELD_BYTES:
                raise Refusal(429, "the server holds too many large requests; try again soon", code="queue_full")
            if not message.get("more_body"):
                return bool(message["type"] == "http.request")

    def _check_size(self, size_bytes: int) -> None:
        if size_bytes > self._max_bytes:
            raise Refusal(413, f"the body is larger than {self._max_bytes >> 20} MiB")


def _replaying(body: bytearray, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": bytes(body)}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
