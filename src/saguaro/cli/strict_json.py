"""Writes JSON that any parser reads. Python's own may hold NaN and Infinity, which JSON does not have."""

import json
import math

from saguaro.json_types import Json


def dumps(value: Json, indent: int | None = None, ensure_ascii: bool = False) -> str:
    """NaN becomes null, since pandas means a gap by it. An infinity becomes its name, as text."""
    try:
        text = json.dumps(value, ensure_ascii=ensure_ascii, allow_nan=False, indent=indent)
    except ValueError:
        text = json.dumps(_finite(value), ensure_ascii=ensure_ascii, indent=indent)
    # A user's text may hold half a surrogate pair, which JSON can spell and UTF-8 cannot.
    return text.encode(errors="backslashreplace").decode()


def _finite(value: Json) -> Json:
    match value:
        case dict():
            return {name: _finite(item) for name, item in value.items()}
        case list() | tuple():
            return list(map(_finite, value))
        case float() if math.isnan(value):
            return None
        case float() if math.isinf(value):
            return "Infinity" if value > 0 else "-Infinity"
    return value
