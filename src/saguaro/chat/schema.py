"""What a tool's JSON schema says of the value at one place in its arguments."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from urllib.parse import unquote

from saguaro.json_types import Json, JsonMapping

_JSON_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
# Schemas that are written by hand often have Python's names for the types.
_PYTHON_TYPES = {python.__name__: name for python, name in _JSON_TYPES.items()}
# Bounds the work on one place. A schema with more references and alternatives there is taken to allow anything.
_MAX_STEPS = 256


class Schema:
    def __init__(self, root: JsonMapping, given: Sequence[Json]) -> None:
        """The value follows one of the `given` schemas, whose references point into `root`."""
        self._root = root
        self._given = given

    @cached_property
    def alternatives(self) -> list[JsonMapping]:
        """The schemas that the value may follow, with unions and references opened."""
        found: list[JsonMapping] = []
        waiting = list(reversed(self._given))
        for _ in range(_MAX_STEPS):
            if not waiting:
                return found
            schema = waiting.pop()
            if not isinstance(schema, Mapping):
                found.append({})
                continue
            parts = self._parts(schema)
            if not parts or types_of(schema):
                found.append(schema)
            waiting += reversed(parts)
        return []

    @cached_property
    def types(self) -> frozenset[str]:
        """Empty if any type will do."""
        each = [types_of(schema) for schema in self.alternatives]
        return frozenset().union(*each) if all(each) else frozenset()

    @cached_property
    def words(self) -> list[str]:
        """The strings that the value may be, if the schema lists them."""
        each = [_listed(schema) for schema in self.alternatives if "string" in types_of(schema)]
        return [value for values in each for value in values if isinstance(value, str)] if all(each) else []

    @cached_property
    def properties(self) -> dict[str, "Schema"]:
        given: dict[str, list[Json]] = {}
        for properties in self._values("properties", Mapping):
            for key, schema in properties.items():
                given.setdefault(key, []).append(schema)
        return {key: Schema(self._root, schemas) for key, schemas in given.items()}

    def allows(self, json_type: str) -> bool:
        return not self.types or json_type in self.types or (json_type == "integer" and "number" in self.types)

    def requires(self, key: str) -> bool:
        return any(key in required for required in self._values("required", list))

    def member(self, key: str) -> "Schema":
        return self.properties.get(key, self._other_members)

    def item(self, index: int) -> "Schema":
        leading = [*self._values("prefixItems", list), *self._values("items", list)]
        if given := [schemas[index] for schemas in leading if index < len(schemas)]:
            return Schema(self._root, given)
        return self._other_items

    @cached_property
    def _other_members(self) -> "Schema":
        has_patterns = self._values("patternProperties", Mapping)
        return Schema(self._root, [] if has_patterns else self._values("additionalProperties", Mapping))

    @cached_property
    def _other_items(self) -> "Schema":
        return Schema(self._root, self._values("items", Mapping))

    def _values(self, keyword: str, shape: type) -> list[Json]:
        return [schema[keyword] for schema in self.alternatives if isinstance(schema.get(keyword), shape)]

    def _parts(self, schema: JsonMapping) -> list[Json]:
        """The schemas that this one is made of. A part that only narrows the type that it has is left out."""
        parts = [referred_to(self._root, schema["$ref"])] if isinstance(schema.get("$ref"), str) else []
        for keyword in ("anyOf", "oneOf", "allOf"):
            union = schema[keyword][:_MAX_STEPS] if isinstance(schema.get(keyword), list) else []
            only_narrows = keyword == "allOf" or types_of(schema)
            parts += filter(_says_type, union) if only_narrows else union
        return parts


ANYTHING = Schema({}, [])


def json_type(value: Json) -> str:
    return _JSON_TYPES.get(type(value), "object")


def types_of(schema: JsonMapping) -> list[str]:
    """The types that a schema names or implies, not counting its references and alternatives."""
    named = schema.get("type") or []
    names = [str(name).lower() for name in (named if isinstance(named, list) else [named])]
    types = [_PYTHON_TYPES.get(name, name) for name in names] or list(map(json_type, _listed(schema)))
    if not types:
        types = [name for keyword, name in (("properties", "object"), ("items", "array")) if keyword in schema]
    if types and schema.get("nullable") is True:
        types.append("null")
    return list(dict.fromkeys(types)) if set(types) <= set(_JSON_TYPES.values()) else []


def referred_to(root: JsonMapping, reference: str) -> Json:
    """None if the reference leads nowhere, or out of this schema."""
    start, *steps = unquote(reference).split("/")
    schema: Json = root if start == "#" else None
    for step in steps:
        if isinstance(schema, list):
            schema = {str(index): part for index, part in enumerate(schema[:_MAX_STEPS])}
        schema = schema.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(schema, Mapping) else None
    return schema


def _listed(schema: JsonMapping) -> list[Json]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else []


def _says_type(schema: Json) -> bool:
    return isinstance(schema, Mapping) and bool(types_of(schema) or schema.keys() & {"$ref", "anyOf", "oneOf", "allOf"})
