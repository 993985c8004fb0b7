"""Well-known fields of a request that would change its answer, and that a line of a file may not have."""

from saguaro.cli.batch.line_settings import KNOWN_FIELDS
from saguaro.errors import OptionError
from saguaro.json_types import JsonObject
from saguaro.server import fields

# The server takes these. A line says the same in the field beside each.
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
_SERVER_ONLY: fields.NeutralValues = {
    **dict.fromkeys(_OTHER_NAMES, ("", {})),
    "n_predict": (-1,),
    "repeat_penalty": (1,),
}
CHECKED_FIELDS = frozenset((*_SERVER_ONLY, *fields.CHAT_COMPLETIONS, *fields.COMPLETIONS))


def check_fields(given: JsonObject, is_chat: bool, is_body: bool) -> None:
    """`is_body` says that they are a request in OpenAI's batch format, which carries no data."""
    table = {**_SERVER_ONLY, **(fields.CHAT_COMPLETIONS if is_chat else fields.COMPLETIONS)}
    obeyed = set(KNOWN_FIELDS)
    if is_body:
        obeyed.remove("prompt_logprobs")  # OpenAI's results have no place for them
    elif not isinstance(given.get("reasoning"), dict):  # as text it is a data set's worked answer
        obeyed.add("reasoning")
    if given.get("best_of") == given.get("n"):
        obeyed.add("best_of")
    if name := fields.first_unsupported(given, table, obeyed):
        instead = f"; use {_OTHER_NAMES[name]}" if name in _OTHER_NAMES else ""
        as_data = "" if is_body else f"; if it is data, add --data-field {name}"
        raise OptionError(f"{name} is not supported in a file of prompts{instead}{as_data}")
