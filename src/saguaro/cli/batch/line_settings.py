"""The settings that a line of a file may have for itself, under Saguaro's names or OpenAI's."""

import dataclasses

from saguaro.errors import OptionError, PromptError
from saguaro.json_types import Json, JsonObject
from saguaro.request import SamplingParams

_SAMPLING = tuple(field.name for field in dataclasses.fields(SamplingParams))
LENGTHS = ("max_completion_tokens", "max_new_tokens", "max_tokens")  # one setting; the first that is given wins
_CHAT = ("tools", "tool_choice", "parallel_tool_calls", "reasoning_effort", "chat_template_kwargs")
_OTHERS = ("prompt", "messages", "system", "response_format", "top_logprobs")
KNOWN_FIELDS = tuple(dict.fromkeys((*_OTHERS, *_SAMPLING, *LENGTHS, *_CHAT)))


def sampling_of(fields: JsonObject) -> JsonObject:
    """Keywords of SamplingParams, which checks their values."""
    sampling = {name: _int_if_whole(fields[name]) for name in _SAMPLING if name in fields}
    if (limit := max_tokens_of(fields)) is not None:
        sampling["max_tokens"] = limit
    # OpenAI's chats ask for log-probabilities in one field, and for the top N in another.
    if sampling.get("logprobs") is True:
        sampling["logprobs"] = fields.get("top_logprobs", 0)
    elif fields.get("top_logprobs"):
        raise OptionError("top_logprobs needs logprobs to be true")
    elif sampling.get("logprobs") is False:
        sampling["logprobs"] = None
    if "response_format" in fields:
        wanted = _structured_outputs(fields["response_format"])
        sampling["structured_outputs"] = wanted or fields.get("structured_outputs")
    return sampling


def max_tokens_of(fields: JsonObject) -> Json:
    return next((_int_if_whole(fields[name]) for name in LENGTHS if name in fields), None)


def check_raw(fields: JsonObject) -> None:
    """Raw text has no place for what only a chat template can say."""
    for name in ("system", "tools", "reasoning_effort", "chat_template_kwargs"):
        if fields.get(name):
            raise PromptError(f"{name} needs a chat template, and this prompt is raw text")


def chat_options(fields: JsonObject, variables: JsonObject | None) -> JsonObject:
    """Keywords of Chat. `variables` are the command's own for the template."""
    own_variables = fields.get("chat_template_kwargs", {})
    if not isinstance(own_variables, dict):
        raise OptionError("chat_template_kwargs must be a JSON object")
    effort = fields.get("reasoning_effort") or None
    if not isinstance(effort, str | None):
        raise OptionError("reasoning_effort must be a word, such as low or high")
    return {
        "variables": (variables or {}) | own_variables,
        "tools": fields.get("tools"),
        "one_call": fields.get("parallel_tool_calls") is False,
        "reasoning_effort": effort,
        **_tool_choice(fields.get("tool_choice") or "auto", _names(fields.get("tools"))),
    }


def _int_if_whole(value: Json) -> Json:
    """pandas writes 64.0 in a column that has gaps."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _structured_outputs(response_format: Json) -> JsonObject | None:
    from saguaro.grammars.schemas import enforceable

    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"json_object": True}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema), "strict": False}}:
            return {"json": enforceable(schema)}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return {"json": schema}
    raise OptionError("response_format needs the type text, json_object, or json_schema with json_schema.schema")


def _tool_choice(choice: Json, offered: set[str]) -> JsonObject:
    match choice:
        case "auto":
            return {}
        case "none":
            return {"may_call": set()}
        case "required":
            chosen = offered
            must_call = True
        case {"type": "function"}:
            chosen = _names([choice])
            must_call = True
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": tools}}:
            chosen = _names(tools)
            must_call = mode == "required"
        case _:
            raise OptionError("tool_choice must be auto, none, required, a function or allowed_tools")
    if not chosen or chosen - offered:
        raise OptionError("tool_choice asks for a tool that is not in tools")
    return {"may_call": chosen, "must_call": must_call}


def _names(tools: Json) -> set[str]:
    """A tool without a name is refused later, by the chat template."""
    names = set()
    for tool in tools if isinstance(tools, list) else []:
        match tool:
            case {"function": {"name": str(name)}} | {"name": str(name)}:
                names.add(name)
    return names
