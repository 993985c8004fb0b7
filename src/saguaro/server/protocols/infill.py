"""llama.cpp's POST /infill, which editors use to complete code."""

from collections.abc import Iterator
from functools import partial

from fastapi import APIRouter
from pydantic import Field
from starlette.responses import Response

from saguaro.codec import fields
from saguaro.codec.bodies import Body, Messages, Object
from saguaro.codec.refusal import Refusal
from saguaro.codec.replies import Reply, compact
from saguaro.codec.sampling import Sampling
from saguaro.engine.stepper import Update
from saguaro.server.preprocessing import PreprocessingRoute
from saguaro.server.service import Service
from saguaro.text.infill import Infill


class File(Body):
    filename: str | None = None
    text: str


class InfillBody(Sampling):
    UNSUPPORTED = fields.INFILL

    model: str | None = None
    stream: bool | None = None
    input_prefix: str
    input_suffix: str
    input_extra: Messages[File] | None = None
    prompt: str | None = Field(None, description="The start of the middle.")


def routes(service: Service) -> APIRouter:
    router = APIRouter(route_class=PreprocessingRoute)

    @router.post("/infill")
    def infill(body: InfillBody) -> Response:
        return service.respond(body.model, partial(InfillReply, body))

    return router


class InfillReply(Reply):
    def __init__(self, body: InfillBody, service: Service) -> None:
        files = [(file.filename or "file", file.text) for file in body.input_extra or []]
        prompt = Infill(body.input_prefix, body.input_suffix, body.prompt or "", files)
        # Editors ask for no tokens in order to fill the prefix cache.
        is_silent = body.token_limit() == 0
        params = body.params(service, max_tokens=1) if is_silent else body.params(service)
        super().__init__(service.requests([prompt], params), body.stream, is_silent)
        self._model = service.name

    def whole(self, updates: list[Update]) -> Object:
        [update] = updates
        piece = {"index": 0, "content": "" if self.is_silent else update.text, "stop": update.finished}
        return piece | self._ending() if update.finished else piece

    def frames(self, update: Update) -> Iterator[str]:
        yield f"data: {compact(self.whole([update]))}\n\n"

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    def closing(self) -> list[str]:
        return []

    def failure(self, refusal: Refusal) -> list[str]:
        return [f"data: {compact(refusal.for_openai())}\n\n"]

    def _ending(self) -> Object:
        [sequence], usage = self.sequences, self.usage()
        word = sequence.stop_reason if isinstance(sequence.stop_reason, str) else ""
        return {
            "model": self._model,
            "stop_type": "limit" if sequence.finish_reason == "length" else "word" if word else "eos",
            "stopping_word": word,
            "truncated": False,
            "tokens_predicted": usage.output,
            "tokens_evaluated": usage.prompt,
            "tokens_cached": usage.cached,
        }
