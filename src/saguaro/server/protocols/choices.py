"""What OpenAI's completions and chat completions share: their sampling fields, and replies made of choices."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, Field

from saguaro.engine.intake import Request
from saguaro.request import SamplingParams
from saguaro.results import Stats, ratio
from saguaro.sampling.schemas import enforceable
from saguaro.server import limits
from saguaro.server.bodies import OTHER_SAMPLERS, Body, Many, Object, Stop, Stops, check_schemas
from saguaro.server.encoding import compact
from saguaro.server.pump import Update
from saguaro.server.refusal import Refusal
from saguaro.server.replies import Reply
from saguaro.server.service import Service
from saguaro.server.timeline import timeline

_DONE = "data: [DONE]\n\n"


class StreamOptions(Body):
    include_usage: bool | None = None


class JsonSchema(Body):
    content: Object | None = Field(None, alias="schema")
    strict: bool | None = Field(None, description="False passes over what cannot be enforced.")

    def structure(self) -> Object:
        schema = {"type": "object"} if self.content is None else self.content
        check_schemas(schema, "response_format")
        return {"json": enforceable(schema) if self.strict is False else schema}


class ResponseFormat(JsonSchema):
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


class Sampling(Body):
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
    n: int | None = Field(None, le=limits.SAMPLES)
    stop: Stop | Stops | None = None
    stop_token_ids: Annotated[Many[int], Field(max_length=limits.STOPS)] | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    structured_outputs: Object | None = None
    lookahead: int | None = Field(None, description="0 turns speculation off.")


class Generation(Sampling):
    UNSUPPORTED: ClassVar[Mapping[str, Any]] = OTHER_SAMPLERS | {
        "allowed_token_ids": None,
        "bad_words": None,
        "guided_whitespace_pattern": None,
        "length_penalty": 1,
        "logits_processors": None,
        "lora": None,
        "prompt_embeds": None,
        "prompt_logprobs": None,
        "structural_tag": None,
        "truncate_prompt_tokens": None,
        "use_beam_search": False,
    }

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    timeline: bool | None = Field(None, description="Each streamed chunk then tells of its round.")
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

    def most_tokens(self) -> int | None:
        if self.max_tokens is None and self.n_predict is not None and self.n_predict >= 0:
            return self.n_predict
        return self.max_tokens

    def params(self, service: Service, **more: Any) -> SamplingParams:
        given = {name: getattr(self, name) for name in Sampling.model_fields}
        return service.params(**given | {"structured_outputs": self._structure()} | more)

    def _structure(self) -> Object | None:
        # A response format has always won over structured_outputs.
        ways = {
            "response_format": (self.response_format and self.response_format.wanted()) or self.structured_outputs,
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


class ChoicesReply(Reply):
    ID: ClassVar[str]
    WHOLE: ClassVar[str]
    CHUNK: ClassVar[str]

    def __init__(self, requests: list[Request], body: Generation, service: Service) -> None:
        super().__init__(requests, body.stream)
        self._tokenizer = service.intake.tokenizer
        self._has_timeline = body.timeline
        self._usage_apart = bool(body.stream_options and body.stream_options.include_usage)
        self._head = {
            "id": f"{self.ID}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": service.settings.model,
        }
        self._unfinished = len(self.sequences)

    @abstractmethod
    def _choice(self, update: Update) -> Object:
        """Of a whole reply."""

    def _deltas(self, update: Update) -> list[Object]:
        """The choices of a stream's chunks."""
        return [self._choice(update)]

    def whole(self, updates: list[Update]) -> Object:
        choices = [self._choice(update) for update in sorted(updates, key=lambda update: update.index)]
        figures = {"usage": self._usage(), "metrics": self._metrics()}
        return {**self._head, "object": self.WHOLE, "choices": choices, **figures}

    def frames(self, update: Update) -> Iterator[str]:
        self._unfinished -= update.finished
        extras: Object = {} if self._unfinished else {"metrics": self._metrics()}
        if self._has_timeline:
            extras["timeline"] = timeline(self.sequences[update.index], update)
        for choice in self._deltas(update):
            yield self._chunk([choice], **extras)
            extras = {}

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    def closing(self) -> Iterator[str]:
        if self._usage_apart:
            yield self._chunk([], usage=self._usage())
        yield _DONE

    def failure(self, refusal: Refusal) -> Iterable[str]:
        return f"data: {compact(refusal.for_openai())}\n\n", _DONE

    def _chunk(self, choices: list[Object], **extras: Any) -> str:
        usage = {"usage": None} if self._usage_apart else {}
        return f"data: {compact({**self._head, 'object': self.CHUNK, 'choices': choices, **usage, **extras})}\n\n"

    def _ending(self, update: Update) -> Object:
        sequence = self.sequences[update.index]
        return {
            "index": update.index,
            "finish_reason": sequence.finish_reason if update.finished else None,
            "stop_reason": sequence.stop_reason if update.finished else None,
        }

    def _usage(self) -> Object:
        usage = self.usage()
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.output,
            "total_tokens": usage.prompt + usage.output,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
        }

    def _metrics(self) -> Object:
        stats = sum((request.stats for request in self.requests), Stats())
        return {
            "seed": self.requests[0].seed,
            "speculative_decoding": {
                "mean_acceptance_length": stats.tokens_per_round,
                "draft_acceptance_rate": ratio(stats.accepted_tokens, stats.drafted_tokens),
                "num_spec_steps": stats.rounds,
                "num_draft_tokens": stats.drafted_tokens,
                "num_accepted_draft_tokens": stats.accepted_tokens,
                "cache_hits": stats.cache_hits,
                "cache_misses": stats.cache_misses,
                "draft_wait_s": stats.draft_wait_s,
                "tokens_per_second": stats.tokens_per_second,
            },
        }

    def _name(self, token: int) -> str:
        """Part of a character is spelt out, so that different tokens keep different names."""
        own = self._tokenizer.token_bytes(token)
        try:
            return own.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in own)
