"""A model's settings, checked as they are read. It remembers which were, so that none is ignored in silence."""

import math
from collections.abc import Sequence

from saguaro.errors import ModelError
from saguaro.json_types import Json, JsonMapping, JsonObject
from saguaro.options import is_whole

# Far above any real count of layers, heads or experts, and low enough that a damaged file is refused at once.
MAX_PARTS = 4096


class Config:
    """Every way of reading a key marks it as read, and `unread` lists the rest.

    A value of the wrong type or range raises a ModelError that names the key. So does a missing one without a default.
    """

    def __init__(self, given: JsonMapping, defaults: JsonMapping | None = None) -> None:
        self._given = given
        self._values = {**(defaults or {}), **given}
        self._read: set[str] = set()

    def get(self, key: str, default: Json = None) -> Json:
        """The value, unchecked. A null counts as absent."""
        self._read.add(key)
        return default if self._values.get(key) is None else self._values[key]

    def flag(self, key: str) -> bool:
        return bool(self.get(key))

    def size(self, key: str, default: int | None = None, minimum: int = 1, maximum: float = math.inf) -> int:
        """A whole number, such as a width or a length."""
        value = self.get(key, default)
        if not is_whole(value) or not minimum <= value <= maximum:
            limits = f"from {minimum}" + (f" to {maximum}" if maximum < math.inf else "")
            raise ModelError(f"the config needs a whole number for {key}, {limits}, not {value!r}")
        return int(value)

    def count(self, key: str, default: int | None = None, minimum: int = 1) -> int:
        """A small whole number, such as that of the layers, heads or experts."""
        return self.size(key, default, minimum, MAX_PARTS)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not isinstance(value, int | float) or not math.isfinite(value):
            raise ModelError(f"the config needs a number for {key}, not {value!r}")
        return float(value)

    @property
    def layers(self) -> range:
        """The indices of the layers."""
        return range(self.count("num_hidden_layers"))

    def per_layer(self, key: str, default: Sequence[Json], allowed: Sequence[Json]) -> Sequence[Json]:
        """A list with one of the allowed values for each layer."""
        values: Sequence[Json] = self.get(key, default)
        if not isinstance(values, list | tuple) or len(values) < len(self.layers):
            raise ModelError(f"the config's {key} needs an entry for each of its {len(self.layers)} layers")
        for value in values:
            if value not in allowed:
                raise ModelError(f"{value!r} in {key} is not supported; these are: {', '.join(map(str, allowed))}")
        return values[: len(self.layers)]

    def refuse(self, key: str, allowed: Sequence[Json] = (None, False)) -> None:
        """Raises unless the setting has one of the values that we can honour."""
        if self.get(key) not in allowed:
            raise ModelError(f"{key} = {self.get(key)!r} is not supported")

    def unread(self) -> JsonObject:
        """The settings that were given and are switched on, but that nothing has asked for."""
        return {key: value for key, value in self._given.items() if value and key not in self._read}
