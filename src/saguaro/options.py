"""Checked keyword options: a field declares its help text and its legal values once."""

import dataclasses
import difflib
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta

from saguaro.errors import OptionError

# Returns the value in its plain form, or raises ValueError with what it must be.
Check = Callable[[Any], Any]


def option(default: Any, check: Check, help: str, *, is_secret: bool = False) -> Any:
    """A dataclass field. None is legal wherever it is the default. A secret is never shown."""
    return dataclasses.field(default=default, repr=not is_secret, metadata={"check": check, "help": help})


class Options:
    """The base of frozen dataclasses whose fields come from `option`."""

    def __new__(cls, *args: Any, **keywords: Any) -> Self:
        known = [field.name for field in _fields(cls)]
        for name in keywords:
            if name not in known:
                raise OptionError(f"unknown option {name!r}{suggestion(name, known)}")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for field in _fields(type(self)):
            value = getattr(self, field.name)
            if value is None and field.default is None:
                continue
            try:
                object.__setattr__(self, field.name, field.metadata["check"](value))
            except ValueError as error:
                given = f", not {value!r:.80}" if field.repr else ""
                raise OptionError(f"{field.name} must be {error}{given}") from None


def _fields(cls: Any) -> tuple[dataclasses.Field[Any], ...]:
    return dataclasses.fields(cls)


def suggestion(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(known), n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


def is_whole(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def conforming(kind: Any, expected: str) -> Check:
    """Takes numbers, or a collection of them, that fit this type and its msgspec constraints. They may be numpy's."""

    def check(value: Any) -> Any:
        try:
            return msgspec.convert(msgspec.to_builtins(value, enc_hook=_as_builtin), kind, str_keys=True)
        except (msgspec.ValidationError, TypeError, ValueError, RecursionError):
            raise ValueError(expected) from None

    return check


def _as_builtin(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return dict(value) if isinstance(value, Mapping) else list(value)


def whole(low: int, high: int = 2**31 - 1) -> Check:
    return conforming(Annotated[int, Meta(ge=low, le=high)], f"a whole number from {low} to {high}")


def real(low: float, high: float, *, above: bool = False) -> Check:
    if above:
        return conforming(Annotated[float, Meta(gt=low, le=high)], f"a number above {low:g} and at most {high:g}")
    return conforming(Annotated[float, Meta(ge=low, le=high)], f"a number of at least {low:g} and at most {high:g}")


flag = conforming(bool, "true or false")


def names_class(name: str) -> bool:
    return bool(re.fullmatch(r"[^\W\d][\w.]*:[^\W\d]\w*", name)) and not os.path.exists(name)


def one_of(*choices: str, or_class: bool = False) -> Check:
    def check(value: Any) -> str:
        if not isinstance(value, str) or not (value in choices or (or_class and names_class(value))):
            others = ", or module:Class" if or_class else ""
            raise ValueError(f"one of {', '.join(choices)}{others}")
        return value

    return check
