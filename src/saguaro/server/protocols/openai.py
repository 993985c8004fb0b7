"""The routes of OpenAI's completions, chat completions and list of models. The bodies and replies are in codec/."""

from functools import partial

from fastapi import APIRouter
from starlette.responses import Response

from saguaro.codec import chat_completions, completions
from saguaro.server.json_response import JsonResponse
from saguaro.server.preprocessing import PreprocessingRoute
from saguaro.server.service import Service


def routes(service: Service) -> APIRouter:
    router = APIRouter(route_class=PreprocessingRoute)

    @router.post("/v1/chat/completions", name="chat_completions")
    def chat(body: chat_completions.ChatCompletion) -> Response:
        return service.respond(body.model, partial(chat_completions.prepare, body, service))

    @router.post("/v1/completions", name="completions")
    def complete(body: completions.Completion) -> Response:
        return service.respond(body.model, partial(completions.prepare, body, service))

    card = {
        "id": service.name,
        "object": "model",
        "created": service.started_at,
        "owned_by": "saguaro",
        "root": service.settings.root,
        "max_model_len": service.input_processor.max_length,
    }

    @router.get("/v1/models")
    async def models() -> JsonResponse:
        return JsonResponse({"object": "list", "data": [card]})

    @router.get("/v1/models/{name:path}")
    async def model(name: str) -> JsonResponse:
        service.check_model(name)
        return JsonResponse(card)

    return router
