"""OpenAI's Responses API, without its stored state: POST /v1/responses."""

import itertools
import json
import secrets
import time
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from fastapi import APIRouter
from starlette.responses import Response

from saguaro.chat.blocks import Block, Event
from saguaro.engine.intake import Request
from saguaro.errors import PromptTooLong
from saguaro.server.bodies import Object
from saguaro.server.protocols.responses_input import CUSTOM_ARGUMENT, Offered, ResponsesBody, as_chat, offered_tools
from saguaro.server.refusal import Refusal, as_refusal
from saguaro.server.replies import BlockReply, typed_event
from saguaro.server.service import Service
from saguaro.server.workshop import WorkshopRoute

# The type of the one part that an item of each kind has.
_PARTS = {"text": "output_text", "reasoning": "reasoning_text"}


def routes(service: Service) -> APIRouter:
    router = APIRouter(route_class=WorkshopRoute)

    @router.post("/v1/responses")
    def responses(body: ResponsesBody) -> Response:
        try:
            return service.respond(body.model, partial(_prepare, body, service))
        except PromptTooLong as error:
            if not body.stream:
                raise
            # Codex knows an overflow only as a stream that failed.
            events = _Events(body, service.settings.model)
            return Response(
                "".join([*events.opening(), events.failure(as_refusal(error))]), media_type="text/event-stream"
            )

    return router


def _prepare(body: ResponsesBody, service: Service) -> "ResponsesReply":
    if "message.output_text.logprobs" in (body.include or []):
        raise Refusal(400, "include: logprobs are given by chat completions only", "include")
    offered = offered_tools(body)
    params = service.params(
        **body.model_dump(include={"temperature", "top_p", "top_k", "presence_penalty", "frequency_penalty", "seed"}),
        max_tokens=body.max_output_tokens,
        structured_outputs=body.text.format.wanted() if body.text and body.text.format else None,
    )
    [request] = service.requests([as_chat(body, offered)], params)
    return ResponsesReply(request, body, offered, service.settings.model)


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
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "tool_choice": body.tool_choice if isinstance(body.tool_choice, str) else "auto",
            "tools": [],
        }

    def response(self, status: str, **fields: Any) -> Object:
        return self._response | {"status": status} | fields

    def event(self, name: str, /, **fields: Any) -> str:
        return typed_event({"type": f"response.{name}", "sequence_number": next(self._numbers), **fields})

    def opening(self) -> list[str]:
        return [self.event("created", response=self.response("in_progress")), self.progress()]

    def progress(self) -> str:
        return self.event("in_progress", response=self.response("in_progress"))

    def failure(self, refusal: Refusal) -> str:
        error = {"code": refusal.code or "server_error", "message": refusal.message}
        return self.event("failed", response=self.response("failed", error=error))


class ResponsesReply(BlockReply):
    def __init__(self, request: Request, body: ResponsesBody, offered: Mapping[str, Offered], model: str) -> None:
        super().__init__(request, body.stream)
        self._offered = offered
        self._events = _Events(body, model)
        self._encrypts = "reasoning.encrypted_content" in (body.include or [])

    def result(self) -> Object:
        usage = self.usage()
        return self._events.response(
            "incomplete" if self.is_cut_short else "completed",
            incomplete_details={"reason": "max_output_tokens"} if self.is_cut_short else None,
            output=[self._item(block, is_done=True) for block in self.blocks],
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
        elif event.step == "close":
            yield about("custom_tool_call_input.delta", delta=item["input"])
            yield about("custom_tool_call_input.done", input=item["input"])
        if event.step == "close":
            yield self._events.event("output_item.done", output_index=block.index, item=item)

    def keep_alive(self) -> str:
        return self._events.progress()

    def closing(self) -> list[str]:
        response = self.result()
        return [self._events.event(response["status"], response=response)]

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
        tool, namespace = self._offered[block.name]
        call = {"call_id": block.call_id, "name": tool.name} | ({"namespace": namespace} if namespace else {})
        if tool.type == "function":
            return {"type": "function_call", "id": f"fc_{block.key}", **call, "arguments": arguments}
        # Half of a patch must not be applied.
        text = _custom_input(arguments) if arguments and not block.is_broken else ""
        return {"type": "custom_tool_call", "id": f"ctc_{block.key}", **call, "input": text}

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


def _custom_input(arguments: str) -> str:
    """A model may give the one argument another name."""
    values = json.loads(arguments)
    text = values.get(CUSTOM_ARGUMENT, next(iter(values.values())) if len(values) == 1 else None)
    return text if isinstance(text, str) else arguments
