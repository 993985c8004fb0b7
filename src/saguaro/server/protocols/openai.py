"""The routes of OpenAI's completions and chat completions. The bodies and replies are in codec/."""

from functools import partial

from fastapi import APIRouter
from starlette.responses import Response

from saguaro.codec import chat_completions, completions
from saguaro.server.preprocessing import PreprocessingRoute
from saguaro.server.service import Service


def routes(service: Service) -> APIRouter:
    router = APIRouter(route_class=PreprocessingRoute)

    @router.post("/v1/chat/completions", name="chat_completions")
    def chat(body: chat_completions.ChatCompletion) -> Response:
        return service.respond(body.model, partial(chat_completions.prepare, body))

    @router.post("/v1/completions", name="completions")
    def complete(body: completions.Completion) -> Response:
        return service.respond(body.model, partial(completions.prepare, body))

    return router
