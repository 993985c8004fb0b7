"""Turns each kind of structured output into a grammar in Lark's syntax, as llguidance reads it."""

import json
import re
from collections.abc import Mapping
from typing import Any

from saguaro.errors import OptionError
from saguaro.sampling.matcher import limits

# Free whitespace would let a model pad its answer for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# llguidance then passes over the keywords that it does not know.
_LENIENT = {"lenient": True, "coerce_one_of": True}
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
_SCHEMAS_BY_NAME = ("properties", "$defs", "definitions")
_VALUES = ("const", "enum", "default", "examples")
# Of one object. The time that llguidance takes to compile it grows with the square of each.
MOST_PROPERTIES = 2048
MOST_OPTIONAL_PROPERTIES = 1000


def json_rule(schema: Mapping[str, Any]) -> str:
    """The right side of a Lark rule."""
    options = _SPACING | (_LENIENT if schema.get("x-guidance") == _LENIENT else {})
    rule = f"%json {json.dumps({**schema, 'x-guidance': options})}"
    if _is_too_wide(schema):
        raise OptionError(
            f"an object in a schema may have at most {MOST_PROPERTIES} properties, "
            f"and at most {MOST_OPTIONAL_PROPERTIES} of them may be optional"
        )
    return rule


def _is_too_wide(schema: Any) -> bool:
    if isinstance(schema, list):
        return any(map(_is_too_wide, schema))
    if not isinstance(schema, Mapping):
        return False
    properties, required = schema.get("properties"), schema.get("required")
    if isinstance(properties, Mapping):
        names = {name for name in required if isinstance(name, str)} if isinstance(required, list) else set()
        optional = properties.keys() - names
        if len(optional) > MOST_OPTIONAL_PROPERTIES or len(optional) + len(names) > MOST_PROPERTIES:
            return True
    return any(map(_is_too_wide, schema.values()))


def as_lark(wanted: Mapping[str, Any]) -> str:
    """From SamplingParams.structured_outputs."""
    [(kind, content)] = wanted.items()
    if kind == "json":
        return f"start: {json_rule(content)}"
    if kind == "choice":
        return f"start: {' | '.join(json.dumps(text, ensure_ascii=False) for text in content)}"
    if kind == "regex":
        from llguidance import regex_to_lark

        return f"start: /{regex_to_lark(content, '')}/"
    return _from_gbnf(content) if _GBNF_RULE.search(content) else str(content)


def enforceable(schema: Mapping[str, Any]) -> dict[str, Any]:
    """As much of a schema as llguidance can enforce: at the least, its type."""
    lenient = {**schema, "x-guidance": _LENIENT}
    if _compiles(lenient):
        return lenient
    simpler: dict[str, Any] = _without_hard_patterns(lenient)
    if _compiles(simpler):
        return simpler
    return {"type": "object"} if schema.get("type") == "object" else {}


def _without_hard_patterns(schema: Any) -> Any:
    """Such as those that look ahead, which no finite automaton can follow."""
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
        elif key != "pattern" or _compiles({"type": "string", "pattern": value}):
            kept[key] = _without_hard_patterns(value)
    return kept


def _compiles(schema: Mapping[str, Any]) -> bool:
    from llguidance import LLMatcher

    if _is_too_wide(schema):
        return False
    grammar = LLMatcher.grammar_from_lark(as_lark({"json": schema}))
    is_error, _ = LLMatcher.validate_grammar_with_warnings(grammar, limits=limits())
    return not is_error


def _from_gbnf(grammar: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    try:
        return gbnf_to_lark(grammar)
    except Exception as error:  # its errors have no base of their own
        raise OptionError(f"the GBNF grammar cannot be read: {error!s:.500}") from None
