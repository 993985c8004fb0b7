"""The sampling fields of OpenAI's and Anthropic's requests, and the model whose defaults fill them in.

vLLM and llama.cpp add fields of their own, which are here too.
"""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from saguaro.codec import limits
from saguaro.codec.bodies import Body, Many, Object, Stop, Stops, check_schemas
from saguaro.codec.refusal import Refusal
from saguaro.engine.input_processor import InputProcessor, Prompt, Request
from saguaro.grammars.schemas import enforceable
from saguaro.request import SamplingParams


@dataclass(frozen=True)
class ServedModel:
    name: str
    input_processor: InputProcessor
    defaults: SamplingParams  # for what a body leaves out

    def params(self, **given: Any) -> SamplingParams:
        check_schemas(given.get("structured_outputs"), "response_format")
        given["stop"] = given.get("stop") or None
        if given.get("top_p") == 0:  # the APIs allow it, for the likeliest token alone
            given["top_p"] = 1e-9
        return replace(self.defaults, **{name: value for name, value in given.items() if value is not None})

    def requests(self, prompts: list[Prompt], params: SamplingParams, must_fit: int | None = None) -> list[Request]:
        """A reply ends where the context does. A server adds its limits, and sees that `must_fit` tokens would fit."""
        return self.input_processor.requests(prompts, [params] * len(prompts))


class JsonSchema(Body):
    content: Object | None = Field(None, alias="schema")
    strict: bool | None = Field(None, description="False passes over what cannot be enforced.")

    def structure(self) -> Object:
        schema = {"type": "object"} if self.content is None else self.content
        check_schemas(schema, "response_format")
        return {"json": enforceable(schema) if self.strict is False else schema}


class ResponseFormat(JsonSchema, extra="allow"):
    """Chat completions have the schema one level down. Responses and llama.cpp's clients have it here."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def wanted(self) -> Object | None:
        if self.type == "text":
            return None
        source = self.json_schema or self
        if source.content is None and self.type == "json_schema":
            raise Refusal(400, "response_format needs its schema under json_schema.schema", "response_format")
        return source.structure()


class Caching(Body):
    """Which requests may share the prefix cache with this one. Every protocol has these."""

    cache_salt: str | None = Field(default=None, max_length=limits.SALT_CHARACTERS)
    cache_prompt: bool | None = None


class _SameNames(Caching):
    """The fields that SamplingParams has under the same name. It checks their ranges."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    logit_bias: Object | None = Field(None, max_length=limits.BIASES)
    seed: int | None = None
    stop: Stop | Stops | None = None
    stop_token_ids: Annotated[Many[int], Field(max_length=limits.STOPS)] | None = None
    max_tokens: int | None = None
    repeat_last_n: int | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    structured_outputs: Object | None = None
    lookahead: int | None = Field(None, description="0 turns speculation off.")


class Sampling(_SameNames):
    max_completion_tokens: int | None = None
    response_format: ResponseFormat | None = None
    # vLLM's older names.
    guided_json: Object | str | None = None
    guided_regex: str | None = None
    guided_choice: Many[str] | None = None
    guided_grammar: str | None = None
    # llama.cpp's.
    json_schema: Object | None = None
    grammar: str | None = None
    n_predict: int | None = None

    def token_limit(self) -> int | None:
        predicted = None if (self.n_predict or 0) < 0 else self.n_predict
        given = (self.max_completion_tokens, self.max_tokens, predicted)
        return next((tokens for tokens in given if tokens is not None), None)

    def params(self, model: ServedModel, own_format: ResponseFormat | None = None, **more: Any) -> SamplingParams:
        """`own_format` is from the place where this protocol has its response format."""
        given = {name: getattr(self, name) for name in _SameNames.model_fields}
        given |= {"max_tokens": self.token_limit(), "structured_outputs": self._structure(own_format)}
        return model.params(**given | more)

    def _structure(self, own_format: ResponseFormat | None) -> Object | None:
        ways = {
            "format": own_format and own_format.wanted(),
            "response_format": self.response_format and self.response_format.wanted(),
            "structured_outputs": self.structured_outputs,
            "guided_json": self.guided_json is not None and {"json": self.guided_json},
            "guided_regex": self.guided_regex and {"regex": self.guided_regex},
            "guided_choice": self.guided_choice and {"choice": self.guided_choice},
            "guided_grammar": self.guided_grammar and {"grammar": self.guided_grammar},
            "json_schema": self.json_schema is not None and {"json": self.json_schema},
            "grammar": self.grammar and {"grammar": self.grammar},
        }
        asked = {name: way for name, way in ways.items() if isinstance(way, dict)}
        if len(asked) > 1:
            raise Refusal(400, f"give only one of {' and '.join(asked)}", next(iter(asked)))
        return next(iter(asked.values()), None)
