"""Finds a config's family among the files in models/families, and refuses the settings that it does not read."""

import functools
import importlib
import pkgutil
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from saguaro.errors import ModelError
from saguaro.json_types import JsonMapping
from saguaro.models import families
from saguaro.models.architecture import Architecture
from saguaro.models.config import Config
from saguaro.models.family import Family

# Other architectures compute something for a key with one of these in its name, and no published config of ours has
# one as a leftover.
_ARITHMETIC = re.compile("softcap|^clip_|_multiplier|alibi|^logits?_scal|^scale_(emb|depth)|sink")
# These may be leftovers, which transformers ignores too. But a model that brings its own code may use them.
_SUSPECT = re.compile("rope|rotary|window|scal|cap|clip|norm|bias|expert|_act|layer_types")


@functools.cache
def all_families() -> list[Family]:
    """Every `Family` at the top level of a file in models/families."""
    names = [f"{families.__name__}.{module.name}" for module in pkgutil.iter_modules(families.__path__)]
    declared = (value for name in names for value in vars(importlib.import_module(name)).values())
    return [value for value in declared if isinstance(value, Family)]


def find_family(name: object, names_of: Callable[[Family], tuple[str, ...]]) -> Family:
    """`names_of` picks the names to look among: a family's model types, or its GGUF architectures."""
    known = {alias: family for family in all_families() for alias in names_of(family)}
    if not isinstance(name, str) or name not in known:
        raise ModelError(f"the architecture {name!r} is not supported; these are: {', '.join(sorted(known))}")
    return known[name]


def read_config(contents: JsonMapping) -> tuple[Family, Architecture]:
    """Reads a config.json, as transformers v4 or v5 writes it. Of a multimodal model it takes the text model."""
    family = find_family(contents.get("model_type"), lambda one: one.model_types)
    has_own_code = "AutoModel" in str(contents.get("auto_map"))
    if isinstance(text := contents.get("text_config"), dict):
        family = find_family(text.get("model_type") or contents["model_type"], lambda one: one.model_types)
        contents = _text_config(contents, text, family)
    config = Config(contents, family.defaults)
    architecture = describe(family, config)
    _refuse_unread({key: value for key, value in config.unread().items() if key not in family.harmless}, has_own_code)
    return family, architecture


def _text_config(wrapper: JsonMapping, text: JsonMapping, family: Family) -> JsonMapping:
    """The config of the text model in a multimodal one. Either of the two may tie the head to the embedding.

    `wrapper_ties` in a family's defaults is what transformers assumes where the outer config does not say.
    """
    key = "tie_word_embeddings"
    is_tied = wrapper.get(key, family.defaults.get("wrapper_ties")) or text.get(key)
    if is_tied or key in wrapper:
        return {**text, key: is_tied}
    return text


def describe(family: Family, config: Config) -> Architecture:
    with bad_settings_explained():
        architecture = family.describe(config)
    if any(key in config.unread() for key in ("num_experts", "num_local_experts", "n_routed_experts")):
        raise ModelError(f"mixtures of experts are not supported in the architecture {family.model_types[0]!r}")
    return architecture


def _refuse_unread(settings: JsonMapping, has_own_code: bool) -> None:
    keys = [key for key in settings if _ARITHMETIC.search(key) or (has_own_code and _SUSPECT.search(key))]
    if keys:
        named = ", ".join(f"{key} = {settings[key]!r:.40}" for key in keys)
        raise ModelError(
            f"these settings may change its text, and are not supported in this architecture: {named}; "
            "if the model does not need them, take them out of its config.json"
        )


@contextmanager
def bad_settings_explained() -> Iterator[None]:
    """Turns the errors that a malformed value causes into a ModelError, so a family need not check each value."""
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelError(f"the config has a missing or bad setting: {error}") from None
