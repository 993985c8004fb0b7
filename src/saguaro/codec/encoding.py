"""Writes the JSON of replies."""

import io
import json
from typing import Any


def compact(content: Any) -> str:
    """ASCII only, so that it can quote a lone surrogate from a request."""
    # Unlike dumps, dump lets other threads run meanwhile. A large reply would otherwise hold up every stream.
    text = io.StringIO()
    json.dump(content, text, allow_nan=False, separators=(",", ":"))
    return text.getvalue()


def with_members(encoded: str, members: str) -> str:
    """Adds members, such as `"a":1`, to an object in JSON. What is long and sent often is then encoded only once."""
    return f"{encoded[:-1]},{members}}}"
