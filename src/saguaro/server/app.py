"""The routes."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import prometheus_client
from fastapi import APIRouter, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import FileResponse, Response
from starlette.staticfiles import StaticFiles

from saguaro.engine.intake import Intake
from saguaro.errors import PromptTooLong, SaguaroError
from saguaro.launch.assembly import Assembly
from saguaro.server import bodies, translate
from saguaro.server.delivery import Delivery
from saguaro.server.gate import Gate
from saguaro.server.metrics import Metrics
from saguaro.server.pump import Pump
from saguaro.server.refusal import Json, Refusal
from saguaro.server.replies import Reply

_STATIC = Path(__file__).with_name("static")
_PAGE_POLICY = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; form-action 'none'"


@dataclass(frozen=True)
class Site:
    model: str  # its name in the API
    root: str  # where it came from
    api_key: str | None = None
    max_queue: int = 1024


def make_app(parts: Assembly, site: Site, pump: Pump, metrics: Metrics) -> FastAPI:
    # The usual pages of documentation would load scripts from other hosts.
    app = FastAPI(title="Saguaro", docs_url=None, redoc_url=None, default_response_class=Json)
    app.add_middleware(Gate, api_key=site.api_key)
    for kind in (Refusal, SaguaroError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _refuse)
    for routes in (_openai(parts.intake, site, pump), _tokens(parts.intake), _operation(parts, pump, metrics)):
        app.include_router(routes)
    app.mount("/static", StaticFiles(directory=_STATIC))
    return app


def _openai(intake: Intake, site: Site, pump: Pump) -> APIRouter:
    routes = APIRouter(prefix="/v1")
    card = {"id": site.model, "object": "model", "created": int(time.time()), "owned_by": "saguaro"}
    card |= {"root": site.root, "max_model_len": intake.max_length}

    def check_model(name: str | None) -> None:
        if name and name != site.model:
            raise Refusal(
                404, f"the model {name!r:.200} is not served here; {site.model!r} is", "model", "model_not_found"
            )

    async def generate(body: bodies.Generation, prepare: Callable[[Any, Intake, str], Reply]) -> Response:
        check_model(body.model)
        pump.check_room(1)
        return Delivery(await asyncio.to_thread(prepare, body, intake, site.model), pump)

    @routes.post("/chat/completions")
    async def chat_completions(body: bodies.ChatCompletion) -> Response:
        return await generate(body, translate.chat)

    @routes.post("/completions")
    async def completions(body: bodies.Completion) -> Response:
        return await generate(body, translate.completion)

    @routes.get("/models")
    async def models() -> Json:
        return Json({"object": "list", "data": [card]})

    @routes.get("/models/{name:path}")
    async def model(name: str) -> Json:
        check_model(name)
        return Json(card)

    return routes


def _tokens(intake: Intake) -> APIRouter:
    routes, tokenizer = APIRouter(), intake.tokenizer

    @routes.post("/tokenize")
    def tokenize(body: bodies.Tokenize) -> Json:
        if (body.prompt is None) == (body.messages is None):
            raise Refusal(400, "give either prompt or messages", "prompt")
        text = (
            body.prompt or ""
            if body.messages is None
            else tokenizer.render_chat(body.messages, body.chat_template_kwargs)
        )
        tokens = tokenizer.encode(
            text, body.messages is None if body.add_special_tokens is None else body.add_special_tokens
        )
        return Json({"tokens": tokens, "count": len(tokens), "max_model_len": intake.max_length})

    @routes.post("/detokenize")
    def detokenize(body: bodies.Detokenize) -> Json:
        if not all(0 <= token < intake.vocab for token in body.tokens):
            raise Refusal(400, f"token ids run from 0 to {intake.vocab - 1}", "tokens")
        return Json({"prompt": tokenizer.decode(body.tokens)})

    @routes.get("/tokenizer_info")
    def tokenizer_info() -> Json:
        return Json(
            {
                name: getattr(tokenizer.wrapped, name)
                for name in ("eos_token", "bos_token", "pad_token", "chat_template")
            }
        )

    return routes


def _operation(parts: Assembly, pump: Pump, metrics: Metrics) -> APIRouter:
    routes = APIRouter()

    @routes.get("/health")
    async def health() -> Json:
        speculator = pump.speculator.state
        status = "failed" if pump.is_dead else "degraded" if speculator == "restarting" else "ok"
        return Json(
            {"status": status, "speculator": speculator, "mode": parts.layout.mode}, 503 if pump.is_dead else 200
        )

    @routes.get("/metrics")
    def scrape() -> Response:
        return Response(prometheus_client.generate_latest(metrics.registry), media_type="text/plain; version=0.0.4")

    @routes.get("/", include_in_schema=False)
    async def page() -> Response:
        return FileResponse(_STATIC / "index.html", headers={"Content-Security-Policy": _PAGE_POLICY})

    return routes


async def _refuse(request: Request, error: Exception) -> Response:
    match error:
        case Refusal():
            return error.response()
        case RequestValidationError():
            # A field that takes several types has an error for each. The deepest came closest.
            problem = max(error.errors(), key=lambda one: (one["type"].endswith("long"), len(one["loc"])))
            if problem["type"] == "json_invalid":
                return Refusal(400, f"the body is not valid JSON: {problem['ctx']['error']}").response()
            path = [str(part) for part in problem["loc"][1:] if str(part).replace("_", "").isalnum()] or ["the body"]
            return Refusal(
                400, f"{'.'.join(path)}: {problem['msg']}", path[0] if problem["loc"][1:] else None
            ).response()
        case HTTPException():
            response = Refusal(error.status_code, f"{error.detail}: {request.method} {request.url.path}").response()
            response.headers.update(error.headers or {})
            return response
    return Refusal(
        400, str(error), code="context_length_exceeded" if isinstance(error, PromptTooLong) else None
    ).response()
