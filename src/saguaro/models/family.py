"""What a file in models/families declares, and how a config finds its family."""

import functools
import importlib
import logging
import pkgutil
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from saguaro.errors import ModelError
from saguaro.models import families
from saguaro.models.architecture import Architecture
from saguaro.models.config import Config
from saguaro.models.naming import Naming

logger = logging.getLogger(__name__)

# A key with one of these in its name probably changes the arithmetic of some model.
_ARITHMETIC = re.compile("rope|rotary|window|scal|multiplier|cap|clip|norm|bias|expert|_act|layer_types|sink|auto_map")


class Sibling(NamedTuple):
    """A small model of the family, for draft="auto"."""

    name: str
    active_parameters: float


class GgufFile(NamedTuple):
    """What a family may need of a GGUF file to complete its config."""

    metadata: Config  # without the architecture's name in front of the keys
    shapes: Mapping[str, tuple[int, ...]]  # of the tensors


@dataclass(frozen=True)
class Family:
    model_types: tuple[str, ...]  # in config.json; those of multimodal checkpoints that hold such a text model too
    describe: Callable[[Config], Architecture]
    defaults: Mapping[str, Any] = field(default_factory=dict)  # what transformers assumes for absent keys
    harmless: tuple[str, ...] = ()  # keys that published configs have, and that transformers does not use either
    names: Naming = field(default_factory=dict)  # in safetensors
    gguf_architectures: tuple[str, ...] = ()
    gguf_names: Naming = field(default_factory=dict)
    # Given the config that the keys common to all GGUF files make, the changes to it.
    gguf_config: Callable[[GgufFile, Mapping[str, Any]], Mapping[str, Any]] = lambda file, common: {}
    end_tokens: tuple[str, ...] = ()  # a GGUF file names only one
    has_mtp: bool = False  # its files may hold the head of models/heads/mtp.py
    siblings: Mapping[int, Sibling] = field(default_factory=dict)  # by the size of the vocabulary


@functools.cache
def all_families() -> list[Family]:
    names = [f"{families.__name__}.{module.name}" for module in pkgutil.iter_modules(families.__path__)]
    declared = (value for name in names for value in vars(importlib.import_module(name)).values())
    return [value for value in declared if isinstance(value, Family)]


def find_family(name: object, names_of: Callable[[Family], tuple[str, ...]]) -> Family:
    known = {own: family for family in all_families() for own in names_of(family)}
    if not isinstance(name, str) or name not in known:
        raise ModelError(f"the architecture {name!r} is not supported; these are: {', '.join(sorted(known))}")
    return known[name]


def read_config(contents: Mapping[str, Any]) -> tuple[Family, Architecture]:
    """Reads a config.json, as transformers v4 or v5 writes it. Of a multimodal model it takes the text model."""
    family = find_family(contents.get("model_type"), lambda one: one.model_types)
    if isinstance(text := contents.get("text_config"), dict):
        family = find_family(text.get("model_type") or contents["model_type"], lambda one: one.model_types)
        # Either level may tie the head. A head that is stored all the same is found later.
        is_tied = contents.get("tie_word_embeddings", family.defaults.get("wrapper_ties")) or text.get(
            "tie_word_embeddings"
        )
        is_said = "tie_word_embeddings" in contents or is_tied
        contents = text | {"tie_word_embeddings": is_tied} if is_said else text
    config = Config(contents, family.defaults)
    architecture = describe(family, config)
    warn_of_unread({key: value for key, value in config.unread().items() if _ARITHMETIC.search(key)}, family.harmless)
    return family, architecture


def describe(family: Family, config: Config) -> Architecture:
    with bad_settings_explained():
        architecture = family.describe(config)
    if any(key in config.unread() for key in ("num_experts", "num_local_experts", "n_routed_experts")):
        raise ModelError(f"mixtures of experts are not supported in the architecture {family.model_types[0]!r}")
    return architecture


def warn_of_unread(settings: Mapping[str, Any], harmless: tuple[str, ...]) -> None:
    if ignored := [f"{key} = {value!r}" for key, value in settings.items() if key not in harmless]:
        logger.warning("These settings of the model are not used, which may change its text: %s.", ", ".join(ignored))


@contextmanager
def bad_settings_explained() -> Iterator[None]:
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelError(f"the config has a missing or bad setting: {error}") from None
