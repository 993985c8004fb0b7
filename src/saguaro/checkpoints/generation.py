"""What a checkpoint's generation config asks for: defaults for sampling, and tokens that are never generated."""

from contextlib import suppress
from typing import Any, NamedTuple

from saguaro.errors import ModelError, OptionError
from saguaro.json_types import Json, JsonMapping
from saguaro.options import is_whole
from saguaro.request import SamplingParams

# The keys that are defaults, and the field of SamplingParams for each.
_SAMPLING_FIELDS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "max_new_tokens": "max_tokens",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "stop_strings": "stop",
    # Only Ollama's parameters have these.
    "repeat_last_n": "repeat_last_n",
    "seed": "seed",
}
# These change the text in transformers or llama.cpp, and are not built. Each is off at zero, and at the value here.
_NOT_BUILT = {
    "sequence_bias": None,
    "no_repeat_ngram_size": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
    "watermarking_config": None,
    "guidance_scale": 1,
    "typical_p": 1,
    "top_h": None,
    "epsilon_cutoff": None,
    "eta_cutoff": None,
    "xtc_probability": None,
    "mirostat": None,
}
# Older checkpoints have these in config.json.
SUPPRESSING_KEYS = ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids")


class Suppressed(NamedTuple):
    always: frozenset[int]
    first: frozenset[int]  # only as the first token


def recommended(config: JsonMapping) -> dict[str, Any]:
    """The fields of SamplingParams that it sets, as far as their values are legal here."""
    fields = {}
    for key, field in _SAMPLING_FIELDS.items():
        with suppress(KeyError, OptionError):
            SamplingParams(**{field: config[key]})
            fields[field] = config[key]
    return fields


def suppressed_tokens(config: JsonMapping, vocab: int, eos_ids: frozenset[int]) -> Suppressed:
    """Refuses every other way in which the config would steer the text."""
    for key, off in _NOT_BUILT.items():
        if config.get(key) and config[key] != off:
            raise _unsupported(f"{key} = {config[key]!r:.60}")
    words = config.get("bad_words_ids") or []
    if not isinstance(words, list) or not all(isinstance(word, list) and len(word) == 1 for word in words):
        raise _unsupported("bad_words_ids that are not one token each")
    # As in transformers, an end token is never a bad word.
    banned = _ids("bad_words_ids", [token for [token] in words], vocab) - eos_ids
    always = _ids("suppress_tokens", config.get("suppress_tokens"), vocab)
    return Suppressed(always | banned, _ids("begin_suppress_tokens", config.get("begin_suppress_tokens"), vocab))


def _ids(key: str, given: Json, vocab: int) -> frozenset[int]:
    """An id outside the vocabulary is never generated anyway."""
    if given is not None and not (isinstance(given, list) and all(map(is_whole, given))):
        raise ModelError(f"its generation config needs a list of token ids for {key}, not {given!r:.60}")
    return frozenset(token for token in given or () if 0 <= token < vocab)


def _unsupported(what: str) -> ModelError:
    return ModelError(
        f"its generation config asks for {what}, which is not supported; to run without that, take the key out of "
        "a copy of generation_config.json or of the GGUF file"
    )
