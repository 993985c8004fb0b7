"""Anthropic's Messages API: POST /v1/messages and /v1/messages/count_tokens."""

import secrets
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, ClassVar, Literal

import pydantic_core
from fastapi import APIRouter
from pydantic import Field
from starlette.responses import Response

from saguaro.chat.blocks import Block, Event
from saguaro.chat.conversation import normalize
from saguaro.chat.fitting import with_one_system_message
from saguaro.chat.template import Chat
from saguaro.engine.intake import Request
from saguaro.server.bodies import (
    Body,
    Effort,
    Many,
    Messages,
    Name,
    Object,
    Stops,
    Tools,
    Variables,
    check_choice,
    function_call,
    function_tool,
)
from saguaro.server.encoding import JsonResponse
from saguaro.server.protocols.choices import ResponseFormat
from saguaro.server.refusal import Refusal
from saguaro.server.replies import BlockReply, typed_event
from saguaro.server.service import Service
from saguaro.server.workshop import WorkshopRoute

# Claude Code starts its system prompt with this line, which differs between conversations and would spoil the cache.
_BILLING = "x-anthropic-billing-header"
# For each kind of block, the type of its deltas and the field that holds their text.
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class Content(Body):
    type: str
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    content: "str | Many[Content] | None" = None
    is_error: bool | None = None


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Many[Content]


class Tool(Body):
    type: str | None = None
    name: Name
    description: str | None = None
    input_schema: Object | None = None
    strict: bool | None = None


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Body):
    type: str


class OutputConfig(Body):
    effort: Effort | None = None
    format: ResponseFormat | None = None


class CountBody(Body):
    UNSUPPORTED: ClassVar[Mapping[str, Any]] = {"container": None, "mcp_servers": None}

    model: str | None = None
    messages: Messages[Turn] = Field(min_length=1, examples=[[{"role": "user", "content": "Hello"}]])
    system: str | Many[Content] | None = None
    tools: Tools[Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    chat_template_kwargs: Variables | None = None


class MessagesBody(CountBody):
    max_tokens: int | None = None
    stop_sequences: Stops | None = None
    stream: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    output_format: ResponseFormat | None = Field(None, description="The older place of output_config.format.")


def routes(service: Service) -> APIRouter:
    router = APIRouter(route_class=WorkshopRoute)

    @router.post("/v1/messages")
    def messages(body: MessagesBody) -> Response:
        return service.respond(body.model, partial(_prepare, body, service))

    @router.post("/v1/messages/count_tokens")
    def count_tokens(body: CountBody) -> JsonResponse:
        service.check_model(body.model)
        tokens = service.tokenize(_as_chat(body))
        return JsonResponse({"input_tokens": len(tokens)})

    return router


def _prepare(body: MessagesBody, service: Service) -> "MessagesReply":
    wanted = (body.output_config.format if body.output_config else None) or body.output_format
    params = service.params(
        **body.model_dump(include={"max_tokens", "temperature", "top_p", "top_k", "seed"}),
        stop=body.stop_sequences,
        structured_outputs=wanted.wanted() if wanted else None,
    )
    [request] = service.requests([_as_chat(body)], params)
    return MessagesReply(request, body.stream, service.settings.model)


def _as_chat(body: CountBody) -> Chat:
    # A tool with a type of its own, such as web search, is one that Anthropic's servers define.
    tools = [tool for tool in body.tools or [] if tool.type in (None, "custom")]
    offered = {tool.name for tool in tools}
    choice = body.tool_choice or ToolChoice(type="auto")
    chosen = {"none": set(), "tool": {choice.name or ""}}.get(choice.type, offered)
    must_call = choice.type in ("any", "tool")
    check_choice(chosen, offered, must_call)

    system = [{"role": "system", "content": text}] if (text := _system_text(body.system)) else []
    messages = [*system, *(message for turn in body.messages for message in _messages(turn))]
    variables: Object = {}
    if messages and messages[-1]["role"] == "assistant":  # the start of the reply, as the client wants it
        variables["continue_final_message"] = True
    if body.thinking is not None:
        variables["enable_thinking"] = body.thinking.type != "disabled"
    effort = body.output_config.effort if body.output_config else None
    return Chat(
        with_one_system_message(normalize(messages)),
        variables | (body.chat_template_kwargs or {}),
        [function_tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in tools],
        may_call=chosen,
        must_call=must_call,
        one_call=bool(choice.disable_parallel_tool_use),
        reasoning_effort="none" if variables.get("enable_thinking") is False else effort,
    )


def _system_text(system: str | list[Content] | None) -> str:
    texts = [_text([block]) for block in system] if isinstance(system, list) else [system or ""]
    return "\n".join(filter(None, (text.partition("\n")[2] if text.startswith(_BILLING) else text for text in texts)))


def _messages(turn: Turn) -> Iterator[Object]:
    """A user's turn holds the tools' results, and each of those is a message of its own."""
    if isinstance(turn.content, str):
        yield {"role": turn.role, "content": turn.content}
        return
    said: list[Content] = []
    thoughts: list[str] = []
    calls: list[Object] = []
    for block in turn.content:
        if block.type == "tool_result":
            content = f"Error: {_text(block.content)}" if block.is_error else _text(block.content)
            yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}
        elif block.type == "tool_use":
            calls.append(function_call(block.id or "", block.name or "", block.input))
        elif block.type in ("thinking", "redacted_thinking"):
            thoughts.append(block.thinking or "")
        else:
            said.append(block)
    if said or thoughts or calls:
        yield {"role": turn.role, "content": _text(said), "reasoning": "\n".join(thoughts) or None, "tool_calls": calls}


def _text(content: str | list[Content] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    for block in content:
        if block.text is None:
            raise Refusal(400, f"content of the type {block.type!r:.80} is not supported; only text is", "messages")
    return "\n".join(block.text or "" for block in content)


class MessagesReply(BlockReply):
    def __init__(self, request: Request, streams: bool | None, model: str) -> None:
        super().__init__(request, streams)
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
        if self.is_cut_short:
            reason = "max_tokens"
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
