"""Ollama's API: /api/chat and /api/generate."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial
from typing import Any

from fastapi import APIRouter
from starlette.responses import Response

from saguaro.chat.blocks import Block, Event, joined
from saguaro.codec.bodies import Object
from saguaro.codec.logprobs import LogprobWriter
from saguaro.codec.refusal import Refusal
from saguaro.codec.replies import BlockReply, compact
from saguaro.engine.input_processor import Request
from saguaro.engine.stepper import Update
from saguaro.server.json_response import JsonResponse
from saguaro.server.preprocessing import PreprocessingRoute
from saguaro.server.protocols.ollama_input import ChatBody, GenerateBody, OllamaGeneration
from saguaro.server.service import Service


def routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/api", route_class=PreprocessingRoute)

    def loaded(body: OllamaGeneration, **empty: Any) -> JsonResponse:
        """A request with nothing to answer asks for the model to be loaded, which it is."""
        return JsonResponse({**head(service.named(body.model).name), **empty, "done": True, "done_reason": "load"})

    @router.post("/chat")
    def chat(body: ChatBody) -> Response:
        if not body.messages:
            return loaded(body, message={"role": "assistant", "content": ""})
        return service.respond(body.model, partial(_prepare, body))

    @router.post("/generate")
    def generate(body: GenerateBody) -> Response:
        if not (body.prompt or body.suffix or body.images):
            return loaded(body, response="")
        return service.respond(body.model, partial(_prepare, body))

    return router


def _prepare(body: ChatBody | GenerateBody, service: Service) -> "OllamaReply":
    [request] = service.requests([body.as_prompt(service)], body.params(service))
    return OllamaReply(request, body, service)


def head(model: str) -> Object:
    return {"model": model, "created_at": datetime.now(UTC).isoformat()}


class OllamaReply(BlockReply):
    """A stream is JSON Lines. Arguments are an object, so each call is sent whole."""

    STREAM_TYPE = "application/x-ndjson"

    def __init__(self, request: Request, body: OllamaGeneration, service: Service) -> None:
        super().__init__(request, streams=body.stream is not False)
        self._model = service.name
        self._is_chat = isinstance(body, ChatBody)
        self._gives_context = isinstance(body, GenerateBody) and not body.raw
        self._logprobs = LogprobWriter(service.input_processor.tokenizer) if body.logprobs else None

    def whole(self, updates: list[Update]) -> Object:
        return super().whole(updates) | self._scores(updates[0])

    def frames(self, update: Update) -> Iterator[str]:
        """The logprobs come with their text, or with none where that is held back."""
        lines = list(super().frames(update))
        if scores := self._scores(update):
            last = json.loads(lines.pop()) if lines else self._piece()
            lines.append(_line(last | scores))
        yield from lines

    def _scores(self, update: Update) -> Object:
        return {"logprobs": self._logprobs.entries(self.sequence, update.tokens)} if self._logprobs else {}

    def result(self) -> Object:
        calls = [block for block in self.blocks if block.is_whole_call]
        return self._piece(joined(self.blocks, "text"), joined(self.blocks, "reasoning"), calls) | self._ending()

    def tell(self, event: Event) -> Iterator[str]:
        if event.step == "grow" and event.block.kind == "text":
            yield _line(self._piece(text=event.text))
        elif event.step == "grow" and event.block.kind == "reasoning":
            yield _line(self._piece(thinking=event.text))
        elif event.step == "close" and event.block.is_whole_call:
            yield _line(self._piece(calls=[event.block]))

    def keep_alive(self) -> str:
        return _line(self._piece())

    def closing(self) -> list[str]:
        return [_line(self._piece() | self._ending())]

    def failure(self, refusal: Refusal) -> list[str]:
        return [_line(refusal.for_ollama())]

    def _piece(self, text: str = "", thinking: str = "", calls: list[Block] | None = None) -> Object:
        more: Object = {"thinking": thinking} if thinking else {}
        if calls:
            more["tool_calls"] = [
                {"id": call.call_id, "function": {"name": call.name, "arguments": json.loads(call.text)}}
                for call in calls
            ]
        said = (
            {"message": {"role": "assistant", "content": text, **more}} if self._is_chat else {"response": text, **more}
        )
        return {**head(self._model), **said, "done": False}

    def _context(self) -> list[int]:
        """The next request could not bring the images back, so it is only the text."""
        tokens = list(self.sequence.tokens)
        for start, stop in reversed(self.sequence.images.extents if self.sequence.images else []):
            del tokens[start:stop]
        return tokens

    def _ending(self) -> Object:
        usage, stats = self.usage(), self.sequence.stats
        return {
            "done": True,
            "done_reason": "length" if self.is_cut_short else "stop",
            **({"context": self._context()} if self._gives_context else {}),
            "total_duration": _nanoseconds(stats.ttft_s + stats.decode_s),
            "load_duration": 0,
            "prompt_eval_count": usage.prompt,
            "prompt_eval_cached_count": usage.cached,
            "prompt_eval_duration": _nanoseconds(stats.ttft_s),
            "eval_count": usage.output,
            "eval_duration": _nanoseconds(stats.decode_s),
        }


def _nanoseconds(duration_s: float) -> int:
    """Never zero, since clients divide by it."""
    return max(1, round(duration_s * 1e9))


def _line(content: Object) -> str:
    return f"{compact(content)}\n"
