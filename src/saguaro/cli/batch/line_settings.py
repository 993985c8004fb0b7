"""The settings that a line of a file may have for itself, under Saguaro's names or OpenAI's."""

import dataclasses

from saguaro.codec import fields as known
from saguaro.errors import OptionError, PromptError
from saguaro.json_types import Json, JsonObject
from saguaro.prompt_files.table_rows import is_everyday_word
from saguaro.request import SamplingParams

_SAMPLING = tuple(field.name for field in dataclasses.fields(SamplingParams))
LENGTHS = ("max_completion_tokens", "max_new_tokens", "max_tokens")  # one setting; the first that is given wins
_CHAT = ("tools", "tool_choice", "parallel_tool_calls", "reasoning_effort", "chat_template_kwargs")
_OTHERS = ("prompt", "messages", "system", "response_format", "top_logprobs")
KNOWN_FIELDS = tuple(dict.fromkeys((*_OTHERS, *_SAMPLING, *LENGTHS, *_CHAT)))

# A body may have these. In a plain line they might be data, so it says the same in the field beside each.
_OTHER_NAMES = {
    "add_generation_prompt": "chat_template_kwargs",
    "continue_final_message": "chat_template_kwargs",
    "documents": "chat_template_kwargs",
    "grammar": "structured_outputs",
    "guided_choice": "structured_outputs",
    "guided_grammar": "structured_outputs",
    "guided_json": "structured_outputs",
    "guided_regex": "structured_outputs",
    "json_schema": "structured_outputs",
    "n_predict": "max_tokens",
    "reasoning": "reasoning_effort",
    "repeat_penalty": "repetition_penalty",
}
_BODY_ONLY: known.NeutralValues = {
    **dict.fromkeys(_OTHER_NAMES, ("", {})),
    "n_predict": (-1,),
    "repeat_penalty": (1,),
}


def sampling_of(fields: JsonObject) -> JsonObject:
    """Keywords of SamplingParams, which checks their values."""
    sampling = {name: fields[name] for name in _SAMPLING if name in fields}
    if (limit := max_tokens_of(fields)) is not None:
        sampling["max_tokens"] = limit
    # OpenAI's chats ask for log-probabilities in one field, and for the top N in another.
    if sampling.get("logprobs") is True:
        sampling["logprobs"] = fields.get("top_logprobs", 0)
    elif fields.get("top_logprobs"):
        raise OptionError("top_logprobs needs logprobs to be true")
    elif sampling.get("logprobs") is False:
        sampling["logprobs"] = None
    return sampling


def max_tokens_of(fields: JsonObject) -> Json:
    return next((fields[name] for name in LENGTHS if name in fields), None)


def check_fields(fields: JsonObject, is_from_table: bool, is_chat: bool) -> None:
    """Refuses a plain line's well-known fields that would change its answer elsewhere, and are not obeyed here."""
    if is_from_table:  # where a column such as audio or grammar is data
        fields = {name: value for name, value in fields.items() if not is_everyday_word(name)}
    table = {**_BODY_ONLY, **known.GENERATION, "add_special_tokens": (not is_chat,)}
    obeyed = set(KNOWN_FIELDS)
    if not isinstance(fields.get("reasoning"), dict):  # as text it is a data set's worked answer
        obeyed.add("reasoning")
    if fields.get("best_of") == fields.get("n"):
        obeyed.add("best_of")
    if name := known.first_unsupported(fields, table, obeyed):
        instead = f"; use {_OTHER_NAMES[name]}" if name in _OTHER_NAMES else ""
        as_data = f"if it is data, add --data-field {name}"
        raise OptionError(f"{name} is not supported in a file of prompts{instead}; {as_data}")


def check_raw(fields: JsonObject) -> None:
    """Raw text has no place for what only a chat template can say."""
    for name in ("system", "tools", "reasoning_effort", "chat_template_kwargs"):
        if fields.get(name):
            raise PromptError(f"{name} needs a chat template, and this prompt is raw text")


def int_if_whole(value: Json) -> Json:
    """pandas writes 64.0 in a column that has gaps."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
