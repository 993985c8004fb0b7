"""The servers of one model that is loaded in this process: one that writes text, or an encoder."""

import asyncio
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

import prometheus_client
import psutil
from fastapi import APIRouter
from starlette.responses import Response

from saguaro.checkpoints.encoders import DESCRIPTIONS, IsEncoder
from saguaro.codec import limits
from saguaro.codec.bodies import Object
from saguaro.codec.refusal import Refusal
from saguaro.config import Settings
from saguaro.embeddings.batcher import Batcher
from saguaro.embeddings.encoder import Encoder
from saguaro.errors import SaguaroError
from saguaro.launch.assembly import Assembly, OnLoss, assemble
from saguaro.launch.neighbours import ALONE, Neighbours
from saguaro.server import tokens
from saguaro.server.app import make_app
from saguaro.server.async_engine import AsyncEngine
from saguaro.server.cards import Card, Residence, decoder_card, encoder_card
from saguaro.server.json_response import JsonResponse
from saguaro.server.metrics import EncoderMetrics, Metrics
from saguaro.server.protocols import embeddings, infill, messages, ollama, openai, responses
from saguaro.server.run import Server
from saguaro.server.service import Service
from saguaro.server.settings import ListedModel, ServerSettings

METRICS_TYPE = "text/plain; version=0.0.4"
GENERATING_PATHS = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/responses/input_tokens",
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/api/chat",
    "/api/generate",
    "/infill",
    "/tokenize",
    "/detokenize",
)


class _OneModel(Server, ABC):
    def __init__(
        self,
        model: ListedModel,
        settings: ServerSettings,
        routers: Iterable[APIRouter],
        registry: prometheus_client.CollectorRegistry,
        max_body_bytes: int = limits.BODY_BYTES,
    ) -> None:
        self.models = [model]
        operation = APIRouter()

        @operation.get("/health")
        async def health() -> JsonResponse:
            state = self._health()
            return JsonResponse(state, 503 if state["status"] == "failed" else 200)

        @operation.get("/metrics")
        def scrape() -> Response:
            return Response(prometheus_client.generate_latest(registry), media_type=METRICS_TYPE)

        @operation.post("/reset_prefix_cache")
        async def reset_prefix_cache() -> Response:
            await self._forget_prefixes()
            return Response()

        super().__init__(make_app(settings, self, [*routers, operation], max_body_bytes), model.name)

    @abstractmethod
    def describe(self) -> Card: ...

    async def card(self, model: ListedModel) -> Card:
        return await asyncio.to_thread(self.describe)

    def residence(self, model: ListedModel) -> Residence:
        on_cards = card_bytes()
        return Residence(resident_bytes(psutil.Process()) + on_cards, on_cards, math.inf)

    def _health(self) -> Object:
        return {"status": "ok"}

    async def _forget_prefixes(self) -> None:
        """An encoder keeps none."""


class TextServer(_OneModel):
    def __init__(
        self, parts: Assembly, model: ListedModel, settings: ServerSettings, neighbours: Neighbours = ALONE
    ) -> None:
        self._parts = parts
        input_processor = parts.input_processor
        if model.system is not None:
            input_processor = replace(input_processor, system=model.system)
        defaults = replace(input_processor.defaults, **model.sampling) if model.sampling else input_processor.defaults
        metrics = Metrics(model.name)
        capacity = parts.engine.scheduler.max_sequences + settings.max_queue
        self._async_engine = AsyncEngine(parts.engine, metrics, capacity, self.stop, neighbours.turn)
        self._service = Service(model.name, input_processor, defaults, model, self._async_engine)
        routers = [module.routes(self._service) for module in (openai, responses, messages, ollama, infill, tokens)]
        reason = f"the model {model.name!r} writes text; this route needs an embedding model or a reranker"
        routers.append(_refusing(embeddings.PATHS, reason))
        may_see = parts.target.tower is not None and parts.target.tower.may_exist
        max_body_bytes = limits.BODY_WITH_IMAGES_BYTES if may_see else limits.BODY_BYTES
        super().__init__(model, settings, routers, metrics.registry, max_body_bytes)

    def describe(self) -> Card:
        own = self._service.input_processor
        return decoder_card(self._parts.target, own.tokenizer, own.template, own.max_length)

    def close(self) -> None:
        self._async_engine.close()
        if self._async_engine.is_dead:
            raise SaguaroError("the engine failed; the log above has the cause")

    def _health(self) -> Object:
        speculator = self._async_engine.speculator.state
        status = "failed" if self._async_engine.is_dead else "degraded" if speculator == "restarting" else "ok"
        return {"status": status, "speculator": speculator, "mode": self._parts.layout.mode}

    async def _forget_prefixes(self) -> None:
        await self._async_engine.between_rounds(self._parts.engine.scheduler.forget_prefixes)


class EncoderServer(_OneModel):
    def __init__(
        self, encoder: Encoder, model: ListedModel, settings: ServerSettings, neighbours: Neighbours = ALONE
    ) -> None:
        self._batcher = Batcher(encoder, neighbours.turn)
        metrics = EncoderMetrics(model.name)
        reason = f"the model {model.name!r} is {DESCRIPTIONS[encoder.files.kind]}, and cannot write text"
        own = embeddings.routes(model, self._batcher, metrics, settings.max_queue)
        super().__init__(model, settings, [own, _refusing(GENERATING_PATHS, reason)], metrics.registry)

    def describe(self) -> Card:
        return encoder_card(self._batcher.encoder.files, self._batcher.encoder.max_length)

    def close(self) -> None:
        self._batcher.close()


@contextmanager
def loaded(
    model: ListedModel, settings: ServerSettings, on_loss: OnLoss, neighbours: Neighbours = ALONE
) -> Iterator[TextServer | EncoderServer]:
    """The server that suits the model's kind."""
    own = Settings(**model.settings)
    server: TextServer | EncoderServer
    with ExitStack() as stack:
        try:
            parts = stack.enter_context(assemble(own, on_loss=on_loss, neighbours=neighbours))
            server = TextServer(parts, model, settings, neighbours)
        except IsEncoder as found:
            neighbours.make_room_for_encoder(found.files)
            server = EncoderServer(Encoder(found.files, own), model, settings, neighbours)
        yield server


def resident_bytes(process: psutil.Process) -> int:
    """With its children, such as a speculator."""
    total = 0
    with suppress(psutil.Error):  # one has just ended
        for own in (process, *process.children(recursive=True)):
            total += own.memory_info().rss
    return total


def card_bytes() -> int:
    """What this process holds on GPUs. One that has not imported torch holds nothing."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return 0
    return sum(map(torch.cuda.memory_reserved, range(torch.cuda.device_count())))


def _refusing(paths: Iterable[str], reason: str) -> APIRouter:
    async def refuse() -> None:
        raise Refusal(400, reason, "model")

    router = APIRouter(include_in_schema=False)
    for path in paths:
        router.add_api_route(path, refuse, methods=["POST"])
    return router
