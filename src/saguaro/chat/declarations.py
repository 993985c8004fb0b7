"""Rewrites the tools for a template that shows only a part of a schema, as Gemma 4's and gpt-oss's do.

References are written out, and optional values become nullable ones. What the template still has no place for goes
into the parameter's description, as JSON.
"""

import functools
from collections.abc import Mapping, Sequence

from saguaro.cancellation import checkpoint
from saguaro.chat.capabilities import Capabilities
from saguaro.chat.inlining import DEFINITIONS, Inliner
from saguaro.chat.literals import as_json
from saguaro.chat.schema import types_of
from saguaro.chat.splices import Splices
from saguaro.json_types import Json, JsonMapping, JsonObject

# The way from the parameters to a schema in them: each step is "properties" or "items".
_Steps = tuple[str, ...]

# Something for a template to show, which it does not have of its own. One shortens long types, so the name is long.
_SIGN = "7351"
_LONG_NAME = f"{'long_' * 12}{_SIGN}"
_SAMPLES: JsonObject = {
    "description": _SIGN,
    "default": _SIGN,
    "enum": [_SIGN],
    "nullable": True,
    "properties": {_LONG_NAME: {"type": "string"}},
    "items": {"type": "boolean"},
    "required": [_LONG_NAME],
    "minimum": int(_SIGN),  # stands for all other keywords
}
# They tell a model nothing.
_NOISE = ("title", "$schema", "$id", "$comment", "discriminator", "x-guidance", *DEFINITIONS)
# A template may take a property with such a name for a keyword.
_KEYWORDS = ("description", "type", "properties", "required", "nullable", "items", "enum", "default")
_DEEPEST = 6


class Declarations:
    def __init__(self, capabilities: Capabilities) -> None:
        self._capabilities = capabilities
        self._shows = functools.cache(self._try_keyword)
        self._shows_property = functools.cache(self._try_property)

    def fit(self, tools: Sequence[JsonMapping], splices: Splices) -> list[JsonMapping]:
        capabilities = self._capabilities
        if not capabilities.shows_tools:
            return list(tools)
        if not self._shows_whole_schemas:
            return [self._simplified(_filled_in(tool)["function"], splices) for tool in tools]
        if not capabilities.takes_bare_tools:
            return list(map(_filled_in, tools))
        return [
            tool if "function" in tool or capabilities.takes_unwrapped_tools else _filled_in(tool) for tool in tools
        ]

    @functools.cached_property
    def _shows_whole_schemas(self) -> bool:
        union = {"anyOf": [{"$ref": "#/$defs/Zqname"}, {"type": "integer", "minimum": int(_SIGN)}]}
        parameters = {"type": "object", "properties": {"word": union}, "$defs": {"Zqname": {"const": "Zqvalue"}}}
        text = self._capabilities.with_parameters(parameters)
        return _SIGN in text and "Zqvalue" in text

    def _simplified(self, function: JsonMapping, splices: Splices) -> JsonObject:
        checkpoint()
        inliner = Inliner(function["parameters"])
        parameters = inliner.inlined()
        shown, hidden = self._parted(parameters | {"type": "object"}, (), splices)
        if inliner.has_left_references:
            hidden |= {key: function["parameters"][key] for key in DEFINITIONS if key in function["parameters"]}
        description = _with_note(function["description"], hidden)
        return {"type": "function", "function": {**function, "description": description, "parameters": shown}}

    def _parted(self, schema: JsonMapping, steps: _Steps, splices: Splices) -> tuple[JsonObject, JsonObject]:
        """What the template shows of a schema in this place, and the rest."""
        types = types_of({key: value for key, value in schema.items() if key != "nullable"})
        kind = types[0] if len(types) == 1 else "any"
        shown: JsonObject = {"type": types if len(types) > 1 else kind}
        hidden: JsonObject = {}
        for keyword, value in schema.items():
            if keyword == "type" or _says_nothing(keyword, value):
                continue
            if not (_is_plain(schema, keyword) and self._has_place(steps, kind, keyword)):
                hidden[keyword] = value
            elif keyword == "properties":
                shown[keyword], rest = self._parted_properties(value, (*steps, keyword), splices)
                hidden |= {keyword: rest} if rest else {}
            elif keyword == "items":
                shown[keyword], rest = self._parted(value, (*steps, keyword), splices)
                hidden |= {keyword: rest} if rest else {}
            else:
                shown[keyword] = value
        if kind == "object" and steps[-1:] != ("items",):
            shown.setdefault("properties", {})
        if hidden and steps and self._has_place(steps, kind, "description"):
            return shown | {"description": _with_note(shown.get("description"), hidden)}, {}
        return shown, hidden

    def _parted_properties(
        self, properties: JsonMapping, steps: _Steps, splices: Splices
    ) -> tuple[JsonObject, JsonObject]:
        shown: JsonObject = {}
        hidden: JsonObject = {}
        for name, schema in properties.items():
            key = name + splices.blank() if name in _KEYWORDS and not self._shows_property(name) else name
            shown[key], rest = self._parted(schema if isinstance(schema, Mapping) else {}, steps, splices)
            hidden |= {name: rest} if rest else {}
        return shown, hidden

    def _has_place(self, steps: _Steps, kind: str, keyword: str) -> bool:
        if not steps and keyword not in ("properties", "required"):
            return False
        return len(steps) <= _DEEPEST and self._shows(steps, kind, keyword if keyword in _SAMPLES else "minimum")

    def _try_keyword(self, steps: _Steps, kind: str, keyword: str) -> bool:
        schema: JsonObject = {"type": kind}
        if kind == "object":
            schema["properties"] = _SAMPLES["properties"] if keyword == "required" else {}
        without, text = (self._in_place(steps, schema | more) for more in ({}, {keyword: _SAMPLES[keyword]}))
        if keyword in ("nullable", "items", "required"):
            return bool(text) and text != without
        return text.count(_SIGN) > without.count(_SIGN)

    def _try_property(self, name: str) -> bool:
        parameters = {"type": "object", "properties": {name: {"type": "string", "description": _SIGN}}}
        return _SIGN in self._capabilities.with_parameters(parameters)

    def _in_place(self, steps: _Steps, schema: JsonObject) -> str:
        for step in reversed(steps):
            is_item = step == "items"
            schema = {"type": "array", step: schema} if is_item else {"type": "object", step: {"word": schema}}
        return self._capabilities.with_parameters(schema)


def with_schema_as_text(tool: JsonMapping) -> JsonMapping:
    """For a template that fails on this tool's schema."""
    function = _filled_in(tool)["function"]
    return _filled_in(
        {"name": function["name"], "description": _with_note(function["description"], function["parameters"])}
    )


def _filled_in(tool: JsonMapping) -> JsonMapping:
    """For a template that fails on a tool without a description or without parameters."""
    function = dict(tool.get("function", tool))
    function["description"] = function.get("description") or ""
    function["parameters"] = function.get("parameters") or {"type": "object", "properties": {}}
    return {"type": "function", "function": function}


def _says_nothing(keyword: str, value: Json) -> bool:
    return keyword in _NOISE or value is None or (keyword == "additionalProperties" and isinstance(value, bool))


def _is_plain(schema: JsonMapping, keyword: str) -> bool:
    """Whether the keyword's value has the shape that templates count on."""
    value = schema[keyword]
    if keyword in ("enum", "required"):
        return isinstance(value, list) and all(isinstance(item, str) for item in value)
    if keyword in ("properties", "items"):
        return isinstance(value, Mapping)
    if keyword == "description" or (keyword == "default" and "enum" in schema):
        return isinstance(value, str)
    return keyword not in ("anyOf", "oneOf", "allOf", "$ref")


def _with_note(description: Json, hidden: JsonObject) -> str:
    note = f"Schema: {as_json(hidden)}" if hidden else ""
    return " ".join(filter(None, [str(description or ""), note]))
