"""The server that clients see. It answers what needs no loaded model, and passes the rest on."""

import asyncio
import contextlib
import logging
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from saguaro.codec import limits
from saguaro.codec.bodies import Object
from saguaro.codec.refusal import Refusal
from saguaro.kv import files
from saguaro.server import durations
from saguaro.server.app import make_app
from saguaro.server.cards import Card, Residence
from saguaro.server.hosting.messages import Describe
from saguaro.server.hosting.metrics import AllMetrics
from saguaro.server.hosting.pool import WorkerPool
from saguaro.server.hosting.proxy import Proxy
from saguaro.server.hosting.worker import Child, Worker
from saguaro.server.json_response import JsonResponse
from saguaro.server.one_model import GENERATING_PATHS, METRICS_TYPE
from saguaro.server.parsing import parse_body
from saguaro.server.protocols import embeddings, ollama
from saguaro.server.protocols.ollama_input import OllamaBody
from saguaro.server.run import Server
from saguaro.server.settings import ListedModel, ServerSettings, chosen

logger = logging.getLogger(__name__)

# A list of models waits this long for one that is still being described, and then gives only its name.
_DESCRIBING_S = 20.0
_HEALTH_S = 2.0
# What Ollama's two routes answer with where there is nothing to say.
_EMPTY_REPLIES: dict[str, Object] = {
    "/api/chat": {"message": {"role": "assistant", "content": ""}},
    "/api/generate": {"response": ""},
}


class Envelope(OllamaBody):
    """The fields of a request that the front reads."""

    model: str | None = None
    keep_alive: str | float | None = None
    prompt: object = None
    suffix: object = None
    images: object = None
    messages: object = None

    def keep_alive_s(self) -> float | None:
        try:
            return None if self.keep_alive is None else durations.seconds(self.keep_alive)
        except ValueError as error:
            raise Refusal(400, f"keep_alive must be {error}", "keep_alive") from None


class Front(Server):
    def __init__(self, models: list[ListedModel], settings: ServerSettings, max_bytes: int | None) -> None:
        self.models = models
        self._folder = tempfile.TemporaryDirectory(prefix="saguaro-")
        self._parsers = ThreadPoolExecutor(2, "envelope")  # few, since each keeps some of the memory that it has used
        self._metrics = AllMetrics()
        self._pool = WorkerPool(Path(self._folder.name), settings, max_bytes, self._metrics.keep)
        self._cards = {model.name: Card() for model in models}
        self._described = {model.name: asyncio.Event() for model in models}
        super().__init__(
            make_app(settings, self, [self._routes()], limits.BODY_WITH_IMAGES_BYTES),
            ", ".join(model.name for model in models),
        )

    async def card(self, model: ListedModel) -> Card:
        worker = self._pool.current.get(model.name)
        if worker and worker.ready:
            self._cards[model.name] = worker.ready.card
            self._described[model.name].set()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._described[model.name].wait(), _DESCRIBING_S)
        return self._cards[model.name]

    def residence(self, model: ListedModel) -> Residence | None:
        for worker in self._pool.loaded:
            if worker.model is model and worker.ready and not worker.has_ended:
                on_cards = worker.ready.card_bytes
                return Residence(worker.resident_bytes() + on_cards, on_cards, max(0, worker.idle_limit_s))
        return None

    def close(self) -> None:
        self._folder.cleanup()

    async def _serve(self, listener: socket.socket) -> None:
        chores = [asyncio.create_task(self._describe_all()), asyncio.create_task(self._pool.sweep())]
        try:
            await super()._serve(listener)
        finally:
            for chore in chores:
                chore.cancel()
            await self._pool.close()

    async def _describe_all(self) -> None:
        """In a child, so that this process never holds a tokenizer."""
        child = Child(Describe(self.models))
        try:
            for model in self.models:
                card = await child.receive()
                if isinstance(card, Card) and not self._described[model.name].is_set():
                    self._cards[model.name] = card
                    if card.problem:
                        logger.warning("%s cannot be opened: %s", model.name, card.problem)
                self._described[model.name].set()
        finally:
            child.kill()

    def _routes(self) -> APIRouter:
        router = APIRouter()
        for path in (*GENERATING_PATHS, *embeddings.PATHS):
            router.add_api_route(path, self._pass_on, methods=["POST"], name=path)

        @router.get("/tokenizer_info")
        async def tokenizer_info(model: str | None = None) -> Response:
            return Proxy(self._pool.using(chosen(self.models, model), None), b"")

        @router.post("/reset_prefix_cache")
        async def reset_prefix_cache() -> Response:
            for worker in self._pool.loaded:
                with contextlib.suppress(httpx.TransportError, RuntimeError):  # it has just left
                    await worker.http.post("/reset_prefix_cache")
            for folder in {model.settings.get("prompt_cache") for model in self.models} - {None}:
                await asyncio.to_thread(files.clear, Path(str(folder)).expanduser())
            return Response()

        @router.get("/health")
        async def health() -> JsonResponse:
            states = await asyncio.gather(*(_health(self._pool.current.get(model.name)) for model in self.models))
            is_degraded = any(state["status"] in ("degraded", "failed") for state in states)
            by_name = {model.name: state for model, state in zip(self.models, states, strict=True)}
            return JsonResponse({"status": "degraded" if is_degraded else "ok", "models": by_name})

        @router.get("/metrics")
        async def scrape() -> Response:
            return Response(await self._metrics.page(self.models, self._pool), media_type=METRICS_TYPE)

        return router

    async def _pass_on(self, request: Request) -> Response:
        body = await request.body()
        envelope = await asyncio.get_running_loop().run_in_executor(self._parsers, parse_body, Envelope, body)
        model = chosen(self.models, envelope.model)
        keep_alive_s = envelope.keep_alive_s()
        empty = _EMPTY_REPLIES.get(request.scope["path"])
        if (
            empty
            and keep_alive_s == 0
            and not (envelope.prompt or envelope.suffix or envelope.images or envelope.messages)
        ):
            await self._pool.unload(model)
            return JsonResponse({**ollama.head(model.name), **empty, "done": True, "done_reason": "unload"})
        return Proxy(self._pool.using(model, keep_alive_s), body)


async def _health(worker: Worker | None) -> Object:
    if worker is None or not worker.ready:
        return {"status": "loading" if worker else "unloaded"}
    try:
        return dict((await worker.http.get("/health", timeout=_HEALTH_S)).json())
    except (httpx.HTTPError, RuntimeError):
        return {"status": "failed"}
