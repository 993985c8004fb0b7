"""Ollama's API: /api/chat and /api/generate, and the routes by which its clients find a model."""

import hashlib
import json
from collections import deque
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from functools import partial
from typing import Any, ClassVar, Literal

from fastapi import APIRouter
from pydantic import Field
from starlette.responses import Response

from saguaro.chat.blocks import Block, Event, joined
from saguaro.chat.template import Chat
from saguaro.engine.intake import Prompt, Request
from saguaro.request import SamplingParams
from saguaro.server.bodies import (
    OTHER_SAMPLERS,
    Body,
    Effort,
    Many,
    Messages,
    Name,
    Object,
    Stops,
    Tools,
    function_call,
    function_tool,
)
from saguaro.server.encoding import JsonResponse, compact
from saguaro.server.refusal import Refusal
from saguaro.server.replies import BlockReply
from saguaro.server.service import Service
from saguaro.server.workshop import WorkshopRoute

# The release of Ollama whose API this is. Clients compare it with the least that they need.
_VERSION = "0.12.11"
_FAMILY = "saguaro"


class Options(Body):
    """Those about loading a model, such as num_ctx, are the server's own flags here."""

    UNSUPPORTED: ClassVar[Mapping[str, Any]] = OTHER_SAMPLERS

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_penalty: float | None = None
    seed: int | None = None
    stop: Stops | None = None
    num_predict: int | None = None


class Generation(Body):
    UNSUPPORTED: ClassVar[Mapping[str, Any]] = {
        "context": None,
        "images": None,
        "logprobs": False,
        "suffix": None,
        "template": None,
        "top_logprobs": 0,
    }

    model: str | None = None
    stream: bool | None = None
    format: Literal["", "json"] | Object | None = None
    think: bool | Effort | None = None
    options: Options | None = None

    def params(self, service: Service) -> SamplingParams:
        options = self.options or Options()
        schema = {"type": "object"} if self.format == "json" else self.format
        return service.params(
            **options.model_dump(exclude={"repeat_penalty", "num_predict"}),
            repetition_penalty=options.repeat_penalty,
            max_tokens=options.num_predict if (options.num_predict or 0) > 0 else None,
            structured_outputs={"json": schema} if schema else None,
        )

    def chat(self, messages: list[Object], tools: list[Object] | None = None) -> Chat:
        variables: Object = {"enable_thinking": True} if self.think is True else {}
        if messages[-1]["role"] == "assistant" and messages[-1]["content"]:
            variables["continue_final_message"] = True
        effort = self.think if isinstance(self.think, str) else "none" if self.think is False else None
        return Chat(messages, variables, tools, reasoning_effort=effort)


class Function(Body):
    name: Name
    description: str | None = None
    parameters: Object | None = None
    arguments: Object | str | None = None


class Tool(Body):
    """A tool that is offered, or a call of one."""

    id: str | None = None
    function: Function


class Message(Body):
    UNSUPPORTED: ClassVar[Mapping[str, Any]] = {"images": None}

    role: str
    content: str | None = None
    thinking: str | None = None
    tool_calls: Many[Tool] | None = None
    tool_call_id: str | None = None
    tool_name: str | None = None


class ChatBody(Generation):
    messages: Messages[Message] | None = Field(None, examples=[[{"role": "user", "content": "Hello"}]])
    tools: Tools[Tool] | None = None


class GenerateBody(Generation):
    prompt: str | None = None
    system: str | None = None
    raw: bool | None = None


class ShowBody(Body):
    model: str | None = None
    name: str | None = None


def routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/api", route_class=WorkshopRoute)
    name = service.settings.model
    details = {"format": "", "family": _FAMILY, "families": [_FAMILY], "parent_model": ""}
    details |= {"parameter_size": "", "quantization_level": ""}
    about = {"modified_at": datetime.fromtimestamp(service.started_at, UTC).isoformat(), "details": details}
    listed = {"name": name, "model": name, "size": 0, "digest": hashlib.sha256(name.encode()).hexdigest(), **about}

    def loaded(body: Generation, **empty: Any) -> JsonResponse:
        """A request with nothing to answer asks for the model to be loaded, which it is."""
        service.check_model(body.model)
        return JsonResponse({**_head(name), **empty, "done": True, "done_reason": "load"})

    @router.post("/chat")
    def chat(body: ChatBody) -> Response:
        if not body.messages:
            return loaded(body, message={"role": "assistant", "content": ""})
        return service.respond(body.model, partial(_prepare_chat, body, service))

    @router.post("/generate")
    def generate(body: GenerateBody) -> Response:
        if not body.prompt:
            return loaded(body, response="")
        return service.respond(body.model, partial(_prepare_generate, body, service))

    @router.get("/tags")
    @router.get("/ps")
    async def models() -> JsonResponse:
        return JsonResponse({"models": [listed]})

    @router.post("/show")
    def show(body: ShowBody) -> JsonResponse:
        service.check_model(body.model or body.name)
        template = service.intake.template
        info = {
            "general.architecture": _FAMILY,
            "general.basename": name,
            f"{_FAMILY}.context_length": service.intake.max_length,
        }
        chats = service.intake.tokenizer.has_chat_template
        capabilities = ["completion", *["tools"] * chats, *["thinking"] * (chats and template.thinks)]
        return JsonResponse(
            {**about, "model_info": info, "capabilities": capabilities, "template": "", "modelfile": ""}
        )

    @router.get("/version")
    async def version() -> JsonResponse:
        return JsonResponse({"version": _VERSION})

    return router


def _prepare_chat(body: ChatBody, service: Service) -> "OllamaReply":
    functions = [tool.function for tool in body.tools or []]
    tools = [function_tool(one.name, one.description, one.parameters) for one in functions]
    [request] = service.requests([body.chat(list(_messages(body.messages or [])), tools)], body.params(service))
    return OllamaReply(request, body, service.settings.model)


def _prepare_generate(body: GenerateBody, service: Service) -> "OllamaReply":
    prompt: Prompt = body.prompt or ""
    if not body.raw and service.intake.tokenizer.has_chat_template:
        system = [{"role": "system", "content": body.system}] if body.system else []
        prompt = body.chat([*system, {"role": "user", "content": body.prompt}])
    [request] = service.requests([prompt], body.params(service))
    return OllamaReply(request, body, service.settings.model)


def _messages(messages: list[Message]) -> Iterator[Object]:
    """Calls may come without ids. A result then belongs to the first call that has none yet."""
    unanswered: deque[str] = deque()
    for index, message in enumerate(messages):
        calls = [
            function_call(call.id or f"call_{index}_{number}", call.function.name, call.function.arguments)
            for number, call in enumerate(message.tool_calls or [])
        ]
        plain: Object = {"role": message.role, "content": message.content or "", "reasoning": message.thinking or None}
        if calls:
            unanswered = deque(call["id"] for call in calls)
            plain["tool_calls"] = calls
        elif message.role == "tool":
            next_id = unanswered.popleft() if unanswered else f"call_{index}"
            plain |= {"tool_call_id": message.tool_call_id or next_id, "name": message.tool_name}
        yield plain


def _head(model: str) -> Object:
    return {"model": model, "created_at": datetime.now(UTC).isoformat()}


class OllamaReply(BlockReply):
    """A stream is JSON Lines. Arguments are an object, so each call is sent whole."""

    STREAM_TYPE = "application/x-ndjson"

    def __init__(self, request: Request, body: Generation, model: str) -> None:
        super().__init__(request, streams=body.stream is not False)
        self._model = model
        self._is_chat = isinstance(body, ChatBody)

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
        return {**_head(self._model), **said, "done": False}

    def _ending(self) -> Object:
        usage, stats = self.usage(), self.sequence.stats
        return {
            "done": True,
            "done_reason": "length" if self.is_cut_short else "stop",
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
