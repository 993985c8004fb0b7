"""Finds how much of a schema that is not strict can be enforced. It compiles, so it runs only in the sandbox.

What llguidance does not support is passed over. A wrong schema, such as one whose $ref leads nowhere, is refused.
"""

import re
import warnings
from collections.abc import Mapping
from typing import Any

from llguidance import LLMatcher

from saguaro.errors import OptionError
from saguaro.grammars.parser_limits import limits, reason_of
from saguaro.grammars.schemas import LENIENT, as_lark

_SCHEMAS_BY_NAME = ("properties", "$defs", "definitions")
_VALUES = ("const", "enum", "default", "examples")
# llguidance's words for a schema that is valid, but beyond it.
_UNSUPPORTED = re.compile(r"not supported|unsupported|unimplemented|not disjoint|too (many|large|big)", re.IGNORECASE)


def enforceable_part(schema: Mapping[str, Any]) -> dict[str, Any] | None:
    """At the least that is the schema's type. None stands for the whole schema."""
    lenient = {**schema, "x-guidance": LENIENT}
    if _error_of(lenient) is None:
        return None
    simpler: dict[str, Any] = _without_hard_patterns(lenient)
    error = _error_of(simpler)
    if error is None:
        return simpler
    if not _UNSUPPORTED.search(error):
        raise OptionError(error)
    return {"type": "object"} if schema.get("type") == "object" else {}


def _without_hard_patterns(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_without_hard_patterns(one) for one in schema]
    if not isinstance(schema, Mapping):
        return schema
    kept = {}
    for key, value in schema.items():
        if key in _SCHEMAS_BY_NAME and isinstance(value, Mapping):
            kept[key] = {name: _without_hard_patterns(own) for name, own in value.items()}
        elif key in _VALUES:
            kept[key] = value
        elif key == "patternProperties" and isinstance(value, Mapping) and any(map(_is_hard, value)):
            # Without the patterns, any further property may be one that they allowed.
            return _without_hard_patterns({**schema, "patternProperties": {}, "additionalProperties": True})
        elif not (key == "pattern" and isinstance(value, str) and _is_hard(value)):
            kept[key] = _without_hard_patterns(value)
    return kept


def _is_hard(pattern: str) -> bool:
    """Whether it is a real pattern that llguidance cannot follow, such as one that looks ahead."""
    error = _error_of({"type": "string", "pattern": pattern})
    if error is None:
        return False
    if _UNSUPPORTED.search(error):
        return True
    try:
        with warnings.catch_warnings(action="ignore"):
            re.compile(pattern)
    except re.error:
        return False
    return True


def _error_of(schema: Mapping[str, Any]) -> str | None:
    grammar = LLMatcher.grammar_from_lark(as_lark({"json": schema}))
    is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=limits())
    return reason_of(messages[0]) if is_error else None
