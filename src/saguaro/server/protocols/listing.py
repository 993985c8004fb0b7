"""The routes by which OpenAI's and Ollama's clients find models. None of them loads one."""

import asyncio
import hashlib
import time
from datetime import UTC, datetime

from fastapi import APIRouter
from starlette.requests import Request

from saguaro.codec.bodies import Object
from saguaro.codec.refusal import Refusal
from saguaro.server.cards import Card, Catalog
from saguaro.server.json_response import JsonResponse
from saguaro.server.parsing import parse_body
from saguaro.server.protocols.ollama_input import ShowBody
from saguaro.server.settings import ListedModel, chosen

# The release of Ollama whose API this is. Clients compare it with the oldest that they need.
_VERSION = "0.12.11"
_FAMILY = "saguaro"
# Ollama's clients show a time this far away as "Forever".
_NEVER = datetime(2200, 1, 1, tzinfo=UTC).timestamp()


def routes(catalog: Catalog) -> APIRouter:
    router = APIRouter()
    started_at = int(time.time())

    async def every_name() -> list[tuple[str, ListedModel, Card]]:
        cards = await asyncio.gather(*map(catalog.card, catalog.models))
        return [(name, model, card) for model, card in zip(catalog.models, cards, strict=True) for name in model.names]

    def for_openai(name: str, model: ListedModel, card: Card) -> Object:
        source = (
            {"root": model.adapters[name], "parent": model.name} if name in model.adapters else {"root": model.root}
        )
        about = {**source, "max_model_len": card.max_length, "capabilities": card.capabilities}
        return {"id": name, "object": "model", "created": started_at, "owned_by": "saguaro", **about}

    def for_ollama(name: str, model: ListedModel, card: Card) -> Object:
        digest = hashlib.sha256((model.adapter_called(name) or model.name).encode()).hexdigest()
        return {"name": name, "model": name, "size": card.size_bytes, "digest": digest, **_about(card, started_at)}

    @router.get("/v1/models")
    async def models() -> JsonResponse:
        return JsonResponse({"object": "list", "data": [for_openai(*one) for one in await every_name()]})

    @router.get("/v1/models/{name:path}")
    async def model(name: str) -> JsonResponse:
        listed = chosen(catalog.models, name)
        return JsonResponse(
            for_openai(name if name in listed.names else listed.name, listed, await catalog.card(listed))
        )

    @router.get("/api/tags")
    @router.head("/api/tags", include_in_schema=False)
    async def tags() -> JsonResponse:
        return JsonResponse({"models": [for_ollama(*one) for one in await every_name()]})

    @router.get("/api/ps")
    async def running() -> JsonResponse:
        loaded = []
        for listed in catalog.models:
            if residence := catalog.residence(listed):
                card = await catalog.card(listed)
                state = {
                    "size": residence.size_bytes,
                    "size_vram": residence.card_bytes,
                    "expires_at": _date(min(_NEVER, time.time() + residence.idle_limit_s)),
                    "context_length": card.max_length,
                }
                loaded.append(for_ollama(listed.name, listed, card) | state)
        return JsonResponse({"models": loaded})

    @router.post("/api/show")
    async def show(request: Request) -> JsonResponse:
        body = await asyncio.to_thread(parse_body, ShowBody, await request.body())
        listed = chosen(catalog.models, body.model or body.name)
        card = await catalog.card(listed)
        if card.problem:
            raise Refusal(500, f"the model {listed.name!r} cannot be opened: {card.problem}")
        return JsonResponse(_about(card, started_at) | _shown(listed, card))

    @router.get("/api/version")
    @router.head("/api/version", include_in_schema=False)
    async def version() -> JsonResponse:
        return JsonResponse({"version": _VERSION})

    return router


def _about(card: Card, started_at: int) -> Object:
    millions = card.parameters / 1e6
    details = {
        "format": card.format,
        "family": _FAMILY,
        "families": [_FAMILY],
        "parent_model": "",
        "parameter_size": f"{millions / 1000:.1f}B" if millions >= 1000 else f"{millions:.2f}M" if millions else "",
        "quantization_level": "",
    }
    return {"modified_at": _date(started_at), "details": details}


def _shown(model: ListedModel, card: Card) -> Object:
    info = {
        "general.architecture": _FAMILY,
        "general.basename": model.name,
        f"{_FAMILY}.context_length": card.max_length,
    }
    # A salt is a secret.
    shown = {name: value for name, value in model.sampling.items() if name != "cache_salt"}
    return {
        "model_info": {key: value for key, value in info.items() if value is not None},
        "capabilities": card.capabilities,
        "system": model.system or card.system or "",
        "parameters": "\n".join(f"{name} {value}" for name, value in shown.items()),
        "template": "",
        "modelfile": "",
    }


def _date(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, UTC).isoformat()
