"""Keeps out the pages of other sites. Without this, any page that the user has open could send work here."""

import ipaddress
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from saguaro.codec.refusal import Refusal
from saguaro.server.json_response import error_response


class OriginCheck:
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
