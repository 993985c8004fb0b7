"""The bodies of requests to Ollama's API, and the prompts that they stand for."""

import math
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from saguaro.chat.conversation import is_plain_answer
from saguaro.chat.images import base64_part
from saguaro.chat.template import Chat
from saguaro.codec import fields, limits
from saguaro.codec.bodies import Body, Effort, Many, Messages, Name, Object, Stops, Tools, function_tool
from saguaro.codec.refusal import Refusal
from saguaro.codec.sampling import Caching
from saguaro.engine.input_processor import Prompt
from saguaro.request import SamplingParams
from saguaro.server import history
from saguaro.server.service import Service
from saguaro.text.infill import Infill

# For whatever neither the request, the operator nor the checkpoint sets.
_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "repeat_last_n": 64}


def _without_fraction(value: Any) -> Any:
    return int(value) if isinstance(value, float) and math.isfinite(value) else value


# Ollama reads every option as a float, so its clients may write 40.0.
Whole = Annotated[int, BeforeValidator(_without_fraction)]


def _check_image_count(count: int) -> None:
    """Here an image is a bare string, which the limit on a body's objects does not count. Each becomes an object."""
    if count > limits.MESSAGES:
        raise Refusal(400, f"there are more than {limits.MESSAGES} images", "images")


def _with_images(text: str, images: list[str] | None) -> str | list[Object]:
    return [*map(base64_part, images), history.text_part(text)] if images else text


class OllamaBody(Body):
    @model_validator(mode="before")
    @classmethod
    def _in_lower_case(cls, given: Any) -> Any:
        """Ollama is written in Go, whose reader of JSON takes a key in any case."""
        return {key.lower(): value for key, value in given.items()} if isinstance(given, dict) else given


class OllamaOptions(Caching):
    """Those about loading a model, such as num_ctx, are the server's own flags here."""

    UNSUPPORTED = fields.OTHER_SAMPLERS

    temperature: float | None = None
    top_p: float | None = None
    top_k: Whole | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: Whole | None = None
    seed: Whole | None = None
    stop: Stops | None = None
    num_predict: Whole | None = None


class OllamaGeneration(OllamaBody, Caching):
    UNSUPPORTED = fields.OLLAMA

    model: str | None = None
    stream: bool | None = None
    format: Literal["", "json"] | Object | None = None
    think: bool | Effort | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    options: OllamaOptions | None = None

    def params(self, service: Service) -> SamplingParams:
        options = self.options or OllamaOptions()
        given = options.model_dump(exclude={"repeat_penalty", "num_predict"})
        given |= self.model_dump(include=set(Caching.model_fields), exclude_none=True)
        unset = {name: value for name, value in _DEFAULTS.items() if not service.has_default(name)}
        given |= {name: value for name, value in unset.items() if given[name] is None}
        schema = {"type": "object"} if self.format == "json" else self.format
        return service.params(
            **given,
            repetition_penalty=options.repeat_penalty,
            max_tokens=options.num_predict if (options.num_predict or 0) > 0 else None,
            structured_outputs={"json": schema} if schema else None,
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
        )

    def chat(self, messages: list[Object], tools: list[Object] | None = None) -> Chat:
        variables: Object = {"enable_thinking": True} if self.think is True else {}
        if is_plain_answer(messages[-1]) and messages[-1]["content"]:
            variables["continue_final_message"] = True
        effort = self.think if isinstance(self.think, str) else "none" if self.think is False else None
        return Chat(messages, variables, tools, reasoning_effort=effort)


class Function(OllamaBody):
    name: Name
    description: str | None = None
    parameters: Object | None = None
    arguments: Object | str | None = None


class Tool(OllamaBody):
    """A tool that is offered, or a call of one."""

    id: str | None = None
    function: Function

    def as_call(self) -> Object:
        return history.function_call(self.id or "", self.function.name, self.function.arguments)


class Message(OllamaBody):
    role: Annotated[str, AfterValidator(str.lower)]
    content: str | None = None
    images: Many[str] | None = None
    thinking: str | None = None
    tool_calls: Many[Tool] | None = None
    tool_call_id: str | None = None
    tool_name: str | None = None

    def in_openai_shape(self) -> Object:
        """Calls and results may lack ids. chat/pairing.py then pairs them by the tool's name, or else in order."""
        text = self.content or ""
        plain = {
            "role": self.role,
            "content": _with_images(text, self.images),
            "reasoning": self.thinking,
            "tool_calls": [call.as_call() for call in self.tool_calls or []],
            "tool_call_id": self.tool_call_id,
            "name": self.tool_name,
        }
        return {key: value for key, value in plain.items() if value or key in ("role", "content")}


class ChatBody(OllamaGeneration):
    messages: Messages[Message] | None = Field(None, examples=[[{"role": "user", "content": "Hello"}]])
    tools: Tools[Tool] | None = None

    def as_prompt(self, service: Service) -> Prompt:
        _check_image_count(sum(len(message.images or []) for message in self.messages or []))
        functions = [tool.function for tool in self.tools or []]
        tools = [function_tool(one.name, one.description, one.parameters) for one in functions]
        messages = (message.in_openai_shape() for message in self.messages or [])
        return self.chat(history.collected(messages, "messages"), tools)


class GenerateBody(OllamaGeneration):
    prompt: str | None = None
    system: str | None = None
    images: Many[str] | None = None
    suffix: str | None = None
    raw: bool | None = None
    context: Many[int] | None = Field(None, max_length=limits.TOKENIZED, description="From the reply before.")

    def as_prompt(self, service: Service) -> Prompt:
        _check_image_count(len(self.images or []))
        if self.raw and (self.system or self.context):
            raise Refusal(400, "a raw prompt cannot have system or context", "raw")
        has_template = service.input_processor.tokenizer.has_chat_template
        if self.images and (self.raw or self.suffix or not has_template):
            raise Refusal(400, "images need the model's chat template, and cannot go with raw or suffix", "images")
        if self.suffix:
            if self.raw or self.context:
                raise Refusal(400, "a suffix cannot go with raw or context", "suffix")
            return Infill(self.prompt or "", self.suffix)
        if not self.raw and has_template:
            system = [{"role": "system", "content": self.system}] if self.system else []
            chat = self.chat([*system, {"role": "user", "content": _with_images(self.prompt or "", self.images)}])
            return replace(chat, context=self.context) if self.context else chat
        text = "\n\n".join(filter(None, [self.system, self.prompt]))
        return self.context + service.tokenize(text, special_tokens=False) if self.context else text


class ShowBody(OllamaBody):
    model: str | None = None
    name: str | None = None
