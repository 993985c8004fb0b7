"""Puts the routes and the checks before them together."""

from pathlib import Path

import prometheus_client
from fastapi import APIRouter, FastAPI
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import FileResponse, Response
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

from saguaro.codec.refusal import Refusal
from saguaro.errors import SaguaroError
from saguaro.launch.assembly import Assembly
from saguaro.server import tokens
from saguaro.server.async_engine import AsyncEngine
from saguaro.server.gate import Gate, OriginCheck
from saguaro.server.json_response import JsonResponse, refuse
from saguaro.server.metrics import Metrics
from saguaro.server.preprocessing import PreprocessingPool
from saguaro.server.protocols import messages, ollama, openai, responses
from saguaro.server.request_log import RequestLog
from saguaro.server.service import ServerSettings, Service

_STATIC = Path(__file__).with_name("static")
_PAGE_POLICY = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; form-action 'none'"


class _PageFiles(StaticFiles):
    """A browser asks each time whether a file has changed, so that it never mixes the scripts of two releases."""

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers["Cache-Control"] = "no-cache"
        return response


def make_app(parts: Assembly, settings: ServerSettings, async_engine: AsyncEngine, metrics: Metrics) -> FastAPI:
    # The usual pages of documentation would load scripts from other hosts.
    app = FastAPI(title="Saguaro", docs_url=None, redoc_url=None, default_response_class=JsonResponse)
    # A request meets these from the last to the first. A browser's preflight has no key, so CORS comes before the gate.
    app.add_middleware(Gate, api_key=settings.api_key)
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=settings.allowed_origins, allow_methods=["*"], allow_headers=["*"]
        )
    app.add_middleware(OriginCheck, allowed=settings.allowed_origins, has_key=settings.api_key is not None)
    app.add_middleware(RequestLog, is_on=settings.logs_requests)
    app.state.preprocessing_pool = PreprocessingPool()
    for kind in (Refusal, SaguaroError, HTTPException):
        app.add_exception_handler(kind, refuse)

    service = Service(settings.model, parts.input_processor, parts.input_processor.defaults, settings, async_engine)
    for module in (openai, responses, messages, ollama, tokens):
        app.include_router(module.routes(service))
    app.include_router(_operation(parts, async_engine, metrics))
    app.mount("/static", _PageFiles(directory=_STATIC))
    return app


def _operation(parts: Assembly, async_engine: AsyncEngine, metrics: Metrics) -> APIRouter:
    router = APIRouter()

    @router.get("/health")
    async def health() -> JsonResponse:
        speculator = async_engine.speculator.state
        status = "failed" if async_engine.is_dead else "degraded" if speculator == "restarting" else "ok"
        state = {"status": status, "speculator": speculator, "mode": parts.layout.mode}
        return JsonResponse(state, 503 if async_engine.is_dead else 200)

    @router.get("/metrics")
    def scrape() -> Response:
        return Response(prometheus_client.generate_latest(metrics.registry), media_type="text/plain; version=0.0.4")

    # Ollama's clients ask for its head, to see that the server is up.
    @router.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    async def page() -> Response:
        headers = {"Content-Security-Policy": _PAGE_POLICY, "Cache-Control": "no-cache"}
        return FileResponse(_STATIC / "index.html", headers=headers)

    return router
