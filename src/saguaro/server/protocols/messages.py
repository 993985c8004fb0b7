"""Anthropic's Messages API: POST /v1/messages and /v1/messages/count_tokens."""

import secrets
from collections.abc import Iterator
from functools import partial
from typing import Any

import pydantic_core
from fastapi import APIRouter
from starlette.responses import Response

from saguaro.chat.blocks import Block, Event
from saguaro.codec.bodies import Object
from saguaro.codec.refusal import Refusal
from saguaro.codec.replies import BlockReply, typed_event
from saguaro.engine.input_processor import Request
from saguaro.server.json_response import JsonResponse
from saguaro.server.preprocessing import PreprocessingRoute
from saguaro.server.protocols.messages_input import MessagesBody, as_chat, check_edits
from saguaro.server.service import Service

# For each kind of block, the type of its deltas and the field that holds their text.
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


def routes(service: Service) -> APIRouter:
    router = APIRouter(route_class=PreprocessingRoute)

    @router.post("/v1/messages")
    def messages(body: MessagesBody) -> Response:
        return service.respond(body.model, partial(_prepare, body))

    @router.post("/v1/messages/count_tokens")
    def count_tokens(body: MessagesBody) -> JsonResponse:
        tokens = service.named(body.model).tokenize(as_chat(body))
        return JsonResponse({"input_tokens": len(tokens)})

    return router


def _prepare(body: MessagesBody, service: Service) -> "MessagesReply":
    wanted = (body.output_config.format if body.output_config else None) or body.output_format
    tokens = body.token_limit()
    only_warms = tokens == 0
    params = body.params(service, wanted, max_tokens=1 if only_warms else tokens, stop=body.stop_sequences or body.stop)
    [request] = service.requests([as_chat(body)], params)
    check_edits(body, len(request.sequences[0].prompt))
    return MessagesReply(request, body.stream, service.name, only_warms)


class MessagesReply(BlockReply):
    def __init__(self, request: Request, streams: bool | None, model: str, is_silent: bool) -> None:
        super().__init__(request, streams, is_silent)
        self._head = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": model}

    def result(self) -> Object:
        content = [_content(block, block.text) for block in self.blocks]
        return {**self._head, "content": content, **self._ending(), "usage": self._usage()}

    def opening(self) -> list[str]:
        """How much of the prompt is cached is not known yet. The closing event corrects the counts."""
        usage = {"input_tokens": len(self.sequence.prompt), "output_tokens": 0}
        message: Object = {**self._head, "content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return [typed_event({"type": "message_start", "message": message})]

    def tell(self, event: Event) -> Iterator[str]:
        block = event.block

        def about(step: str, **fields: Any) -> str:
            return typed_event({"type": f"content_block_{step}", "index": block.index, **fields})

        if event.step == "open":
            yield about("start", content_block=_content(block, ""))
        elif event.step == "grow":
            kind, field = _DELTAS[block.kind]
            yield about("delta", delta={"type": kind, field: event.text})
        else:
            if block.kind == "reasoning":
                yield about("delta", delta={"type": "signature_delta", "signature": block.key})
            yield about("stop")

    def keep_alive(self) -> str:
        return typed_event({"type": "ping"})

    def closing(self) -> Iterator[str]:
        yield typed_event({"type": "message_delta", "delta": self._ending(), "usage": self._usage()})
        yield typed_event({"type": "message_stop"})

    def failure(self, refusal: Refusal) -> list[str]:
        return [typed_event(refusal.for_anthropic())]

    def _ending(self) -> Object:
        stop = self.sequence.stop_reason
        if self.is_silent:
            reason = "max_tokens"
        elif self.is_cut_short:
            has_all = self.usage().output == self.sequence.params.max_tokens
            reason = "max_tokens" if has_all else "model_context_window_exceeded"
        elif any(block.is_whole_call for block in self.blocks):
            reason = "tool_use"
        else:
            reason = "stop_sequence" if isinstance(stop, str) else "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop if reason == "stop_sequence" else None}

    def _usage(self) -> Object:
        usage = self.usage()
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.output,
        }


def _content(block: Block, text: str) -> Object:
    if block.kind == "text":
        return {"type": "text", "text": text}
    if block.kind == "reasoning":
        # Clients send a block of thinking back only if it has a signature. It is never checked.
        return {"type": "thinking", "thinking": text, "signature": block.key if text else ""}
    # Of a broken call, the arguments that are complete, as the client's own reading of a stream has them.
    arguments = pydantic_core.from_json(text or "{}", allow_partial=True)
    return {"type": "tool_use", "id": f"toolu_{block.key}", "name": block.name, "input": arguments}
