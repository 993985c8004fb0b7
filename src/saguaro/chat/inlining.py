"""Writes a schema out without references, `allOf`, or unions with null, as far as that stays small."""

from collections.abc import Mapping

from saguaro.chat.literals import as_json
from saguaro.chat.schema import referred_to, types_of
from saguaro.json_types import Json, JsonMapping, JsonObject

DEFINITIONS = ("$defs", "definitions")
# References can go in circles, or double a schema's size at every level. Past these bounds they stay references.
_MAX_GROWTH = 8
_LONGEST_CHAIN = 8
# Keywords that hold schemas, and are passed on as they are.
_UNOPENED = {"patternProperties", "propertyNames", "not", "if", "then", "else", "contains", "dependentSchemas"}


class Inliner:
    def __init__(self, root: JsonMapping) -> None:
        self._root = root
        self._characters_left = _MAX_GROWTH * len(as_json(root))
        self._sizes: dict[int, int] = {}
        self.has_left_references = False

    def inlined(self) -> JsonObject:
        return self._inlined(self._root, ("#",))

    def _inlined(self, given: Json, chain: tuple[str, ...]) -> JsonObject:
        """`chain` has the references that led here."""
        schema = dict(given) if isinstance(given, Mapping) else {}
        for keyword in (*DEFINITIONS, "title"):
            schema.pop(keyword, None)
        if schema.get("default") is None:
            schema.pop("default", None)
        if isinstance(schema.get("properties"), Mapping):
            schema["properties"] = {name: self._inlined(own, chain) for name, own in schema["properties"].items()}
        for keyword in ("items", "additionalProperties", "prefixItems", "anyOf", "oneOf", "allOf"):
            if isinstance(schema.get(keyword), Mapping):
                schema[keyword] = self._inlined(schema[keyword], chain)
            elif isinstance(schema.get(keyword), list):
                schema[keyword] = [self._inlined(part, chain) for part in schema[keyword]]
        self.has_left_references |= any('"$ref"' in as_json(schema[key]) for key in schema.keys() & _UNOPENED)
        parts = [*self._take_reference(schema, chain), *_take_list(schema, "allOf"), *_take_union(schema)]
        return _with_null_apart(_joined([*parts, schema]))

    def _take_reference(self, schema: JsonObject, chain: tuple[str, ...]) -> list[JsonObject]:
        reference = schema.get("$ref")
        if not isinstance(reference, str):
            return []
        target = referred_to(self._root, reference)
        if id(target) not in self._sizes:
            self._sizes[id(target)] = len(as_json(target)) if self._characters_left > 0 else 0
        self._characters_left -= self._sizes[id(target)]
        if target is None or reference in chain or len(chain) > _LONGEST_CHAIN or self._characters_left <= 0:
            self.has_left_references = True
            if isinstance(target, Mapping) and isinstance(target.get("type"), str):
                schema.setdefault("type", target["type"][:16])
            return []
        del schema["$ref"]
        return [self._inlined(target, (*chain, reference))]


def _take_list(schema: JsonObject, keyword: str) -> list[JsonObject]:
    return list(schema.pop(keyword)) if isinstance(schema.get(keyword), list) else []


def _take_union(schema: JsonObject) -> list[JsonObject]:
    """The schemas that say what the union did. One that cannot be said more simply comes back with its types."""
    variants = _take_list(schema, "anyOf") or _take_list(schema, "oneOf")
    others = [variant for variant in variants if variant.get("type") != "null"]
    nullable = [{"nullable": True}] if len(others) < len(variants) else []
    if len(others) < 2:
        return [*others, *nullable]
    each = [types_of(variant) for variant in others]
    union: JsonObject = {"type": list(dict.fromkeys(name for types in each for name in types))} if all(each) else {}
    if all(variant.keys() <= {"type", "enum"} and isinstance(variant.get("enum"), list) for variant in others):
        union["enum"] = [value for variant in others for value in variant["enum"]]
    elif any(variant.keys() != {"type"} for variant in others):
        union["anyOf"] = others
    return [union, *nullable]


def _joined(parts: list[JsonObject]) -> JsonObject:
    """One schema with the properties of all. Elsewhere a later part has the last word."""
    joined: JsonObject = {}
    properties: dict[str, list[JsonObject]] = {}
    required: list[Json] = []
    for part in parts:
        joined |= part
        if isinstance(part.get("properties"), Mapping):
            for name, schema in part["properties"].items():
                properties.setdefault(name, []).append(schema)
        if isinstance(part.get("required"), list):
            required += part["required"]
    descriptions = dict.fromkeys(part["description"] for part in parts if isinstance(part.get("description"), str))
    if descriptions:
        joined["description"] = " ".join(reversed(descriptions))
    if properties:
        joined["properties"] = {name: own[0] if len(own) == 1 else _joined(own) for name, own in properties.items()}
    return joined | ({"required": required} if required else {})


def _with_null_apart(schema: JsonObject) -> JsonObject:
    """Null leaves the lists of types and values, and a constant becomes a list of one value."""
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    for keyword, null in (("type", "null"), ("enum", None)):
        values = schema.get(keyword)
        if isinstance(values, list) and null in values and len(values) > 1:
            schema |= {keyword: [value for value in values if value != null], "nullable": True}
    return schema
