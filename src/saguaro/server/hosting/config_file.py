"""The TOML file of `saguaro serve --config`: a table [models.NAME] for each model. docs/service.md has an example."""

import dataclasses
import difflib
import os
import tomllib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from saguaro.config import Settings
from saguaro.errors import OptionError
from saguaro.request import SamplingParams
from saguaro.server import durations
from saguaro.server.settings import ListedModel
from saguaro.text.files import read_text

VERSION = 1
_SETTINGS = [field.name for field in dataclasses.fields(Settings)]
# A request alone says how many samples it wants, which of their logprobs, and from which adapter.
SAMPLING = [
    field.name
    for field in dataclasses.fields(SamplingParams)
    if field.name not in (*_SETTINGS, "n", "logprobs", "prompt_logprobs", "lora_name")
]
_KEYS = ["aliases", "system", "keep_alive", *_SETTINGS, *SAMPLING]
# Where these name something beside the file, they mean that. The last two are made if need be.
_SOURCES = ("model", "draft", "chat_template", "lora", "mmproj")
_OUTPUTS = ("prompt_cache", "trace")


def read_config(path: Path, usual: ListedModel) -> list[ListedModel]:
    """`usual` has the command's flags, which hold wherever a model's table is silent."""
    with _about(str(path)):
        try:
            document = tomllib.loads(read_text(path))
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise OptionError(f"this is not valid TOML: {error}") from None
        _check_keys(document, ("version", "models"), "a model's keys go in its table, such as [models.chat]")
        if document.get("version", VERSION) != VERSION:
            raise OptionError(f"version is {document['version']!r:.20}, and this release reads version {VERSION}")
        tables = document.get("models")
        if not tables or not isinstance(tables, dict):
            raise OptionError("models: each model needs a table of its own, such as [models.chat]")
        models = []
        for name, table in tables.items():
            with _about(f"models.{name:.80}"):
                models.append(_model(name, table, path.parent, usual))
        return models


def _model(name: str, table: Any, folder: Path, usual: ListedModel) -> ListedModel:
    if not isinstance(table, dict) or not name.strip():
        raise OptionError('this must be a table with a name, such as [models.chat] with model = "..." under it')
    given = {key.replace("-", "_"): value for key, value in table.items()}
    if len(given) < len(table):
        raise OptionError("a key is there twice, once with - and once with _")
    for key, value in given.items():
        if isinstance(value, dict) and key not in _KEYS:
            hint = f'a name with a dot needs quotes, as in [models."{name}.{key}"], and a table has no others inside'
            _check_keys([key], _KEYS, hint)
    _check_keys(given, _KEYS)
    given = {"model": name} | given
    for key in (*_SOURCES, *_OUTPUTS):
        if key in given:
            given[key] = _beside(folder, given[key], may_be_new=key in _OUTPUTS)
    if isinstance(given.get("lora_modules"), dict):
        given["lora_modules"] = {own: _beside(folder, path) for own, path in given["lora_modules"].items()}
    settings = {**usual.settings, **{key: given[key] for key in _SETTINGS if key in given}}
    sampling = {**usual.sampling, **{key: given[key] for key in SAMPLING if key in given}}
    Settings(**settings)
    SamplingParams(**sampling)
    aliases = given.get("aliases", [])
    aliases = [aliases] if isinstance(aliases, str) else aliases
    if not isinstance(aliases, list) or not all(isinstance(alias, str) and alias.strip() for alias in aliases):
        raise OptionError("aliases must be a list of names")
    if not isinstance(given.get("system", ""), str):
        raise OptionError("system must be text")
    try:
        keep_alive_s = durations.seconds(given["keep_alive"]) if "keep_alive" in given else usual.keep_alive_s
    except ValueError as error:
        raise OptionError(f"keep_alive must be {error}") from None
    return ListedModel(name, settings, aliases, sampling, given.get("system", usual.system), keep_alive_s)


def _beside(folder: Path, value: Any, may_be_new: bool = False) -> Any:
    if value and isinstance(value, str) and (may_be_new or os.path.exists(folder / value)):
        return str(folder.absolute() / os.path.expanduser(value))
    return value


def _check_keys(given: Collection[str], valid: Collection[str], hint: str = "") -> None:
    for key in given:
        if key not in valid:
            [nearest] = difflib.get_close_matches(key.lower(), valid, n=1, cutoff=0)
            raise OptionError(f"unknown key {key!r:.80}; the nearest valid key is {nearest!r}{hint and f' ({hint})'}")


@contextmanager
def _about(place: str) -> Iterator[None]:
    try:
        yield
    except OptionError as error:
        raise OptionError(f"{place}: {error}") from None
