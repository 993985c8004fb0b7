"""OpenAI's Responses API: POST /v1/responses and /v1/responses/input_tokens."""

import itertools
import secrets
import time
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from fastapi import APIRouter
from starlette.responses import Response

from saguaro.chat.blocks import Block, Event
from saguaro.codec.bodies import Object
from saguaro.codec.refusal import Refusal, as_refusal
from saguaro.codec.replies import BlockReply, compact, typed_event, with_members
from saguaro.engine.input_processor import Request
from saguaro.errors import PromptTooLong
from saguaro.server.json_response import JsonResponse
from saguaro.server.preprocessing import PreprocessingRoute
from saguaro.server.protocols.responses_input import ResponsesBody, as_chat
from saguaro.server.protocols.responses_store import ItemStore
from saguaro.server.protocols.responses_tools import Offered, Tool
from saguaro.server.service import Service

# The type of the one part that an item of each kind has.
_PARTS = {"text": "output_text", "reasoning": "reasoning_text"}
# The fields of a request that its response repeats.
_REPEATED = {"instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "text", "top_p"}
_REPEATED |= {"parallel_tool_calls", "tool_choice", "tools"}


def routes(service: Service) -> APIRouter:
    router = APIRouter(route_class=PreprocessingRoute)
    store = ItemStore()

    @router.post("/v1/responses")
    def responses(body: ResponsesBody) -> Response:
        try:
            return service.respond(body.model, partial(_prepare, body, store=store))
        except PromptTooLong as error:
            if not body.stream:
                raise
            # Codex knows an overflow only as a stream that failed.
            events = _Events(body, service.name)
            return Response(
                "".join([*events.opening(), events.failure(as_refusal(error))]), media_type="text/event-stream"
            )

    @router.post("/v1/responses/input_tokens")
    def input_tokens(body: ResponsesBody) -> JsonResponse:
        tokens = service.named(body.model).tokenize(as_chat(body, store.resolved(body.items), body.offered()))
        return JsonResponse({"object": "response.input_tokens", "input_tokens": len(tokens)})

    return router


def _prepare(body: ResponsesBody, service: Service, store: ItemStore) -> "ResponsesReply":
    if "message.output_text.logprobs" in (body.include or []):
        raise Refusal(400, "include: logprobs are given by chat completions only", "include")
    offered = body.offered()
    params = body.params(service, body.answer_format())
    [request] = service.requests([as_chat(body, store.resolved(body.items), offered)], params)
    body.check_compaction(len(request.sequences[0].prompt))
    return ResponsesReply(request, body, offered, service.name, None if body.store is False else store)


class _Events:
    """Numbers a stream's events, and makes those that are about the response as a whole."""

    def __init__(self, body: ResponsesBody, model: str) -> None:
        self._numbers = itertools.count()
        self._response = {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "store": False,
        }
        self.repeated: Object = dict.fromkeys(sorted(_REPEATED)) | {"metadata": {}, "tools": []}
        self.repeated |= {"parallel_tool_calls": True, "tool_choice": "auto"}
        given = body.model_dump(include=_REPEATED, by_alias=True, exclude_unset=True)
        self.repeated |= {name: value for name, value in given.items() if value is not None}
        try:
            self._repeated_members = compact(self.repeated)[1:-1]
        except ValueError:
            raise Refusal(400, "the body holds NaN or an infinite number, which JSON does not allow") from None

    def response(self, status: str, **fields: Any) -> Object:
        """Without what it repeats of the request."""
        return self._response | {"status": status} | fields

    def event(self, name: str, /, **fields: Any) -> str:
        return typed_event({"type": f"response.{name}", "sequence_number": next(self._numbers), **fields})

    def about_response(self, name: str, response: Object) -> str:
        head = compact({"type": f"response.{name}", "sequence_number": next(self._numbers)})
        data = with_members(head, '"response":' + with_members(compact(response), self._repeated_members))
        return f"event: response.{name}\ndata: {data}\n\n"

    def opening(self) -> list[str]:
        return [self.about_response("created", self.response("in_progress")), self.progress()]

    def progress(self) -> str:
        return self.about_response("in_progress", self.response("in_progress"))

    def failure(self, refusal: Refusal) -> str:
        error = {"code": refusal.code or "server_error", "message": refusal.message}
        return self.about_response("failed", self.response("failed", error=error))


class ResponsesReply(BlockReply):
    def __init__(
        self, request: Request, body: ResponsesBody, offered: Mapping[str, Offered], model: str, store: ItemStore | None
    ) -> None:
        super().__init__(request, body.stream, body.only_warms)
        self._store = store
        self._offered = offered
        self._events = _Events(body, model)
        self._encrypts = "reasoning.encrypted_content" in (body.include or [])

    def result(self) -> Object:
        return self._ended() | self._events.repeated

    def _ended(self) -> Object:
        usage = self.usage()
        is_incomplete = self.is_cut_short and not self.is_silent
        output = [self._item(block, is_done=True) for block in self.blocks]
        if self._store is not None:
            for item in output:
                self._store.keep(item)
        return self._events.response(
            "incomplete" if is_incomplete else "completed",
            incomplete_details={"reason": "max_output_tokens"} if is_incomplete else None,
            output=output,
            usage={
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.output,
                "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens()},
                "total_tokens": usage.prompt + usage.output,
            },
        )

    def opening(self) -> list[str]:
        return self._events.opening()

    def tell(self, event: Event) -> Iterator[str]:
        block = event.block
        item = self._item(block, is_done=event.step == "close")
        about = partial(self._events.event, item_id=item["id"], output_index=block.index)
        if event.step == "open":
            yield self._events.event("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield from _text_events(event, partial(about, content_index=0))
        elif item["type"] == "function_call":
            if event.step == "grow":
                yield about("function_call_arguments.delta", delta=event.text)
            elif event.step == "close":
                yield about("function_call_arguments.done", name=item["name"], arguments=item["arguments"])
        elif item["type"] == "custom_tool_call" and event.step == "close":
            yield about("custom_tool_call_input.delta", delta=item["input"])
            yield about("custom_tool_call_input.done", input=item["input"])
        if event.step == "close":
            yield self._events.event("output_item.done", output_index=block.index, item=item)

    def keep_alive(self) -> str:
        return self._events.progress()

    def closing(self) -> list[str]:
        response = self._ended()
        return [self._events.about_response(response["status"], response)]

    def failure(self, refusal: Refusal) -> list[str]:
        return [self._events.failure(refusal)]

    def _item(self, block: Block, is_done: bool) -> Object:
        """It is empty until it is done."""
        status = "in_progress" if not is_done else "incomplete" if block.is_broken else "completed"
        text = block.text if is_done else ""
        if block.kind == "call":
            return self._call(block, text) | {"status": status}
        content = [_part(block, text)] if is_done else []
        if block.kind == "text":
            return {
                "type": "message",
                "id": f"msg_{block.key}",
                "role": "assistant",
                "content": content,
                "status": status,
            }
        # Some clients send back only this field. There is nothing to hide from them.
        kept = {"encrypted_content": text} if self._encrypts and is_done else {}
        return {"type": "reasoning", "id": f"rs_{block.key}", "summary": [], "content": content, **kept}

    def _call(self, block: Block, arguments: str) -> Object:
        # A call of a tool that was not offered is for the client to refuse.
        offered = self._offered.get(block.name) or Offered(Tool.model_construct(name=block.name))
        is_whole = bool(arguments) and not block.is_broken
        return offered.call_item(block.key, arguments, is_whole) | {"call_id": block.call_id}

    def _reasoning_tokens(self) -> int:
        """Those that start before the first reasoning ends."""
        if not self.blocks or self.blocks[0].kind != "reasoning":
            return 0
        transcript, thought = self.sequence.transcript, self.blocks[0].text
        end = transcript.text.find(thought) + len(thought)
        return sum(start < end for start in transcript.starts)


def _text_events(event: Event, about: partial[str]) -> Iterator[str]:
    block = event.block
    name = _PARTS[block.kind]
    logprobs: Object = {"logprobs": []} if block.kind == "text" else {}
    if event.step == "open":
        yield about("content_part.added", part=_part(block, ""))
    elif event.step == "grow":
        yield about(f"{name}.delta", delta=event.text, **logprobs)
    else:
        yield about(f"{name}.done", text=block.text, **logprobs)
        yield about("content_part.done", part=_part(block, block.text))


def _part(block: Block, text: str) -> Object:
    annotations: Object = {"annotations": []} if block.kind == "text" else {}
    return {"type": _PARTS[block.kind], "text": text, **annotations}
