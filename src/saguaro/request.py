"""What a caller asks for."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta

from saguaro.errors import OptionError
from saguaro.json_types import Json, JsonObject
from saguaro.options import Options, conforming, flag, is_whole, option, real, whole

MAX_LOOKAHEAD = 32
MAX_TREE_NODES = 255

_TokenId = Annotated[int, Meta(ge=0)]
_Bias = Annotated[float, Meta(ge=-100, le=100)]
_token_ids = conforming(tuple[_TokenId, ...], "a list of token ids")
_biases = conforming(dict[_TokenId, _Bias], "a mapping from token ids to numbers from -100 to 100")


def _stop_strings(value: Any) -> tuple[str, ...]:
    strings = tuple(value) if isinstance(value, list | tuple | set) else (value,)
    if not all(isinstance(string, str) and string for string in strings):
        raise ValueError("a non-empty string or a list of them")
    return strings


def _structured_outputs(value: Any) -> JsonObject:
    try:
        [(kind, content)] = value.items()
        if kind in ("grammar", "regex") and isinstance(content, str):
            return {kind: content}
        if kind == "choice" and isinstance(content, list | tuple) and {type(text) for text in content} == {str}:
            return {kind: list(content)}
        if kind == "json_object" and content is True:
            return {"json": {"type": "object"}}
        schema = json.loads(content if isinstance(content, str) else json.dumps(content, allow_nan=False))
        if kind == "json" and isinstance(schema, dict):
            return {kind: schema}
    except (AttributeError, TypeError, ValueError, RecursionError):
        pass
    raise ValueError(
        '{"json": a JSON schema}, {"regex": a pattern}, {"choice": a list of texts} '
        'or {"grammar": a grammar in Lark or GBNF}'
    )


def _text(value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError("a non-empty string")
    return value


def _seed(value: Any) -> int | None:
    if not (is_whole(value) and -(2**63) <= value < 2**64):  # msgspec's bounds stop at 2**63
        raise ValueError(f"a whole number from {-(2**63)} to {2**64 - 1}")
    return None if value == -1 else int(value)


@dataclass(frozen=True, kw_only=True)
class SamplingParams(Options):
    """How to choose tokens and when to stop. The names are vLLM's, and hold in every mode."""

    max_tokens: int | None = option(None, whole(1), "Most tokens to generate; by default, the rest of the context.")
    temperature: float = option(1.0, real(0, 2), "0 is greedy.")
    seed: int | None = option(None, _seed, "The same seed gives the same text; by default a random one.")
    stop: str | Sequence[str] | None = option(None, _stop_strings, "End before this text.")
    top_k: int = option(0, whole(-1), "Keep the k likeliest tokens; 0 keeps all.")
    top_p: float = option(1.0, real(0, 1, above=True), "Keep the likeliest tokens that reach this mass.")
    min_p: float = option(0.0, real(0, 1), "Drop tokens below this share of the top probability.")
    presence_penalty: float = option(0.0, real(-2, 2), "Subtracted from tokens already generated.")
    frequency_penalty: float = option(0.0, real(-2, 2), "Subtracted for each time a token was generated.")
    repetition_penalty: float = option(1.0, real(0.01, 100), "Scales down tokens in the prompt or output.")
    repeat_last_n: int = option(-1, whole(-1), "The penalties count only this many last tokens; -1 counts all.")
    logit_bias: Mapping[int, float] | None = option(None, _biases, "Added to a token's logit; as a flag, ID=BIAS.")
    stop_token_ids: Sequence[int] | None = option(None, _token_ids, "End at this token id.")
    min_tokens: int = option(0, whole(0), "Do not stop before this many tokens.")
    ignore_eos: bool = option(False, flag, "Go on past the end-of-sequence token.")
    logprobs: int | None = option(None, whole(0, 20), "Report each token's log-probability, and the top N.")
    prompt_logprobs: int | None = option(None, whole(0, 20), "The same for the prompt's tokens.")
    structured_outputs: Mapping[str, Json] | None = option(
        None, _structured_outputs, 'Hold the text to {"json": SCHEMA}.'
    )
    n: int = option(1, whole(1, 1024), "Samples for each prompt.")
    include_stop_str_in_output: bool = option(False, flag, "Keep the stop string in the text.")
    skip_special_tokens: bool = option(True, flag, "Leave special tokens out of the text.")
    lookahead: int | None = option(None, whole(0, MAX_LOOKAHEAD), "This request's K; 0 is no speculation.")
    lora_name: str | None = option(None, _text, "Which of the lora_modules answers.")
    cache_salt: str | None = option(None, _text, "Share cached prefixes only within this salt.", is_secret=True)
    cache_prompt: bool = option(True, flag, "Share cached prefixes with other requests.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise OptionError(f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens})")
