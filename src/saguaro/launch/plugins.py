"""Loads a user's class that an option names as module:Class."""

import importlib
import os
import sys
from typing import Any

from saguaro.errors import OptionError


def load(name: str, base: type, *others: type) -> type[Any]:
    """A subclass of `base`, or of one of the `others`, which users are not told of."""
    module, _, attribute = name.partition(":")
    if module == "__main__":
        raise OptionError(f"{name} cannot reach the speculator's process; move the class to a module of its own")
    if os.getcwd() not in sys.path:  # a command does not look there by itself
        sys.path.append(os.getcwd())
    try:
        found = getattr(importlib.import_module(module), attribute)
    except Exception as error:  # importing runs the user's code
        if isinstance(error, ModuleNotFoundError) and error.name == module and module.endswith(".py"):
            meant = f"{module.removesuffix('.py')}:{attribute}"
            raise OptionError(f"cannot load {name}: name the module and not its file, as in {meant}") from None
        raise OptionError(f"cannot load {name}: {type(error).__name__}: {error}") from None
    if not (isinstance(found, type) and issubclass(found, (base, *others))):
        raise OptionError(f"{name} must be a subclass of saguaro.extend.{base.__name__}")
    return found
