"""Turns each kind of structured output into a grammar in Lark's syntax, as llguidance reads it."""

import json
import re
from collections.abc import Mapping
from typing import Any

from saguaro.errors import OptionError
from saguaro.grammars.sandbox import sandbox

# Free whitespace would let a model pad its answer for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# llguidance then passes over the keywords that it does not know.
LENIENT = {"lenient": True, "coerce_one_of": True}
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)


def json_rule(schema: Mapping[str, Any]) -> str:
    """The right side of a Lark rule."""
    options = _SPACING | (LENIENT if schema.get("x-guidance") == LENIENT else {})
    return f"%json {_as_json({**schema, 'x-guidance': options})}"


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
    return str(sandbox.run("gbnf_to_lark", content).result if _GBNF_RULE.search(content) else content)


def enforceable(schema: Mapping[str, Any]) -> dict[str, Any]:
    """As much of a schema as llguidance can enforce; see leniency.py. One that is wrong is refused."""
    return each_enforceable([schema])[0]


def each_enforceable(schemas: list[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """For the schemas of one request, which share the sandbox's bounds."""
    parts = sandbox.run("enforceable", _as_json(schemas)).result if schemas else []
    whole = ({**schema, "x-guidance": LENIENT} for schema in schemas)
    return [schema if part is None else part for schema, part in zip(whole, parts, strict=True)]


def _as_json(schema: object) -> str:
    try:
        return json.dumps(schema)
    except RecursionError:
        raise OptionError("the schema is nested too deeply") from None
