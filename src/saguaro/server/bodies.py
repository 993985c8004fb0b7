"""The shapes of requests. Null counts as absent, and unknown fields are let through, as clients expect.

The ranges of the sampling fields are left to SamplingParams.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from saguaro.server import limits

_Stop = Annotated[str, Field(max_length=limits.STOP_CHARACTERS)]
_Ids = Annotated[list[int], Field(fail_fast=True)]


class Body(BaseModel):
    model_config = ConfigDict(strict=True)


class StreamOptions(Body):
    include_usage: bool | None = None


class JsonSchema(Body):
    content: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    content: dict[str, Any] | None = Field(None, alias="schema", description="Where llama.cpp's clients put it.")


class Sampling(Body):
    """The fields that SamplingParams has under the same name."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    seed: int | None = None
    n: int | None = Field(None, le=limits.SAMPLES)
    stop: _Stop | Annotated[list[_Stop], Field(max_length=limits.STOPS)] | None = None
    stop_token_ids: Annotated[_Ids, Field(max_length=limits.STOPS)] | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    structured_outputs: dict[str, Any] | None = None
    lookahead: int | None = Field(None, description="0 turns speculation off.")


class Generation(Sampling):
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    guided_json: Any = Field(None, description="Refused; use response_format.")
    timeline: bool | None = Field(None, description="Each streamed chunk then tells of its round.")


class Completion(Generation):
    prompt: str | _Ids | Annotated[list[str], Field(fail_fast=True)] | Annotated[list[_Ids], Field(fail_fast=True)]
    echo: bool | None = None
    logprobs: int | None = None
    best_of: int | None = None
    suffix: str | None = None


class Function(Body):
    model_config = ConfigDict(extra="allow")
    name: str = Field(min_length=1, max_length=256)
    parameters: dict[str, Any] | None = None


class Tool(Body):
    type: Literal["function"]
    function: Function


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: list[Tool] = Field(fail_fast=True)


class SomeTools(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatCompletion(Generation):
    messages: list[dict[str, Any]] = Field(fail_fast=True, examples=[[{"role": "user", "content": "Hello"}]])
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    tools: Annotated[list[Tool], Field(fail_fast=True)] | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | SomeTools | None = None
    parallel_tool_calls: bool | None = None
    functions: list[Any] | None = Field(None, description="Refused; use tools.")
    chat_template_kwargs: dict[str, Any] | None = None


class Tokenize(Body):
    prompt: str | None = None
    messages: Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = None
    add_special_tokens: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class Detokenize(Body):
    tokens: _Ids
