"""Makes flags from the fields of Settings and SamplingParams, so that each option is declared once."""

import contextlib
import dataclasses
import functools
import inspect
import json
import typing
from collections.abc import Callable, Iterable
from typing import Annotated, Any

import typer

from saguaro.config import Settings
from saguaro.errors import OptionError
from saguaro.prompt_files.json_rows import is_too_deep
from saguaro.request import SamplingParams

Command = Callable[..., None]
Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="The target: a hub id, repo:QUANT, a folder or a GGUF file.")
]


def _json_object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict) and not is_too_deep(value):
            return value
    raise OptionError(f"--chat-template-kwargs takes a JSON object, not {text!r:.80}")


TemplateVariables = Annotated[
    dict[str, Any] | None, typer.Option(parser=_json_object, metavar="JSON", help='Such as {"enable_thinking": false}.')
]

# These come first in --help.
_COMMON = (
    "draft",
    "quantization",
    "prompts",
    "to",
    "host",
    "port",
    "listen",
    "max_tokens",
    "temperature",
    "seed",
    "mode",
)
# Fields that a flag cannot take in their own type.
_FLAG_TYPES: dict[str, Any] = {
    "stop": list[str],
    "stop_token_ids": list[int],
    "logit_bias": list[str],
    "structured_outputs": str,
    "lora_modules": list[str],
}


def _fields(kind: Any) -> dict[str, dataclasses.Field[Any]]:
    return {field.name: field for field in dataclasses.fields(kind)}


SETTINGS = {name: field for name, field in _fields(Settings).items() if name != "model"}
SAMPLING = {name: field for name, field in _fields(SamplingParams).items() if name not in SETTINGS}


def with_flags(settings: Iterable[str] = SETTINGS, sampling: Iterable[str] = ()) -> Callable[[Command], Command]:
    """Adds those flags to a command, which gets the ones given as the dicts `settings` and `sampling`."""
    groups = {"settings": list(settings), "sampling": list(sampling)}
    fields = SETTINGS | SAMPLING

    def decorate(command: Command) -> Command:
        own = inspect.signature(command).parameters

        @functools.wraps(command)
        def run(**values: Any) -> None:
            for group, names in groups.items():
                given = {name: values.pop(name) for name in names}
                if group in own:
                    values[group] = {name: _parsed(name, x) for name, x in given.items() if x not in (None, [])}
            command(**values)

        added = [_parameter(fields[name]) for name in groups["sampling"] + groups["settings"]]
        kept = [p.replace(kind=p.KEYWORD_ONLY) for name, p in own.items() if name not in groups]
        ordered = sorted(kept + added, key=lambda p: _COMMON.index(p.name) if p.name in _COMMON else len(_COMMON))
        run.__signature__ = inspect.Signature(ordered)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in ordered}
        return run

    return decorate


def _parameter(field: dataclasses.Field[Any]) -> inspect.Parameter:
    kind = _FLAG_TYPES.get(field.name) or (typing.get_args(field.type) or [field.type])[0]
    name = field.name.replace("_", "-")
    declaration = f"--{name}/--no-{name}" if field.default is True else f"--{name}"
    option = typer.Option(declaration, help=field.metadata["help"], show_default=False)
    annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _parsed(name: str, value: Any) -> Any:
    """Turns a flag's text into the option's own type, where the two differ."""
    if name == "structured_outputs":
        with contextlib.suppress(ValueError, RecursionError):  # the option's own check then says what it takes
            return json.loads(value)
    if name == "lora_modules":
        return _adapters(value)
    if name != "logit_bias":
        return value
    biases: dict[Any, Any] = {}
    for entry in value:
        try:
            token, _, bias = entry.partition("=")
            biases |= json.loads(entry) if entry.lstrip().startswith("{") else {int(token): float(bias)}
        except (ValueError, RecursionError):
            raise OptionError(f"--logit-bias takes ID=BIAS or a JSON object, not {entry!r:.80}") from None
    return biases


def _adapters(entries: list[str]) -> dict[str, str]:
    """vLLM also takes each as a JSON object."""
    adapters: dict[str, str] = {}
    for entry in entries:
        try:
            own = json.loads(entry) if entry.lstrip().startswith("{") else None
            name, path = (own["name"], own["path"]) if own else entry.split("=", 1)
        except (ValueError, KeyError, RecursionError):
            raise OptionError(f"--lora-modules takes NAME=PATH, not {entry!r:.80}") from None
        if name in adapters:
            raise OptionError(f"--lora-modules has the name {name!r} twice")
        adapters[name] = path
    return adapters
