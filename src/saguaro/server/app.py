"""Puts the routes and the checks before them together."""

from collections.abc import Iterable
from pathlib import Path

from fastapi import APIRouter, FastAPI
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import FileResponse, Response
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

from saguaro.codec.refusal import Refusal
from saguaro.errors import SaguaroError
from saguaro.server.cards import Catalog
from saguaro.server.gate import Gate, OriginCheck
from saguaro.server.json_response import JsonResponse, refuse
from saguaro.server.preprocessing import PreprocessingPool
from saguaro.server.protocols import listing
from saguaro.server.request_log import RequestLog
from saguaro.server.settings import ServerSettings

_STATIC = Path(__file__).with_name("static")
_PAGE_POLICY = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; form-action 'none'"


class _PageFiles(StaticFiles):
    """A browser asks each time whether a file has changed, so that it never mixes the scripts of two releases."""

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers["Cache-Control"] = "no-cache"
        return response


def make_app(settings: ServerSettings, catalog: Catalog, routers: Iterable[APIRouter], max_body_bytes: int) -> FastAPI:
    """Every server has the page and the lists of models, beside its own routes."""
    # The usual pages of documentation would load scripts from other hosts.
    app = FastAPI(title="Saguaro", docs_url=None, redoc_url=None, default_response_class=JsonResponse)
    # A request meets these from the last to the first. A browser's preflight has no key, so CORS comes before the gate.
    app.add_middleware(Gate, api_key=settings.api_key, max_bytes=max_body_bytes)
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=settings.allowed_origins, allow_methods=["*"], allow_headers=["*"]
        )
    app.add_middleware(OriginCheck, allowed=settings.allowed_origins, has_key=settings.api_key is not None)
    app.add_middleware(RequestLog, is_on=settings.logs_requests)
    app.state.preprocessing_pool = PreprocessingPool()
    for kind in (Refusal, SaguaroError, HTTPException):
        app.add_exception_handler(kind, refuse)

    for router in (*routers, listing.routes(catalog)):
        app.include_router(router)

    # Ollama's clients ask for its head, to see that the server is up.
    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    async def page() -> Response:
        headers = {"Content-Security-Policy": _PAGE_POLICY, "Cache-Control": "no-cache"}
        return FileResponse(_STATIC / "index.html", headers=headers)

    app.mount("/static", _PageFiles(directory=_STATIC))
    return app
