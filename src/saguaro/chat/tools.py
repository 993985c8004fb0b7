"""The tools that a chat offers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from saguaro.errors import PromptError
from saguaro.json_types import Json, JsonMapping

_JSON_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
# Bounds the work on a schema whose references go in circles.
_MOST_ALTERNATIVES = 64


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: JsonMapping  # a JSON schema, which may be empty
    strict: bool  # its arguments must follow that schema
    given: JsonMapping  # what the chat template sees, with its keys in the caller's order

    @staticmethod
    def read(given: Json) -> "Tool":
        """From OpenAI's shape, or from a Python function with type hints and a docstring."""
        if callable(given):
            given = _described(given)
        function = given.get("function", given) if isinstance(given, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise PromptError('a tool is {"type": "function", "function": {"name": ..., "parameters": ...}}')
        parameters = function.get("parameters") or {}
        if not isinstance(parameters, Mapping):
            raise PromptError(f"the parameters of the tool {function['name']!r:.80} must be a JSON schema")
        return Tool(function["name"], parameters, bool(function.get("strict")), given)

    @property
    def properties(self) -> JsonMapping:
        properties = self.parameters.get("properties")
        return properties if isinstance(properties, Mapping) else {}

    def alternatives(self, key: str) -> list[JsonMapping]:
        """The schemas that an argument may follow, with unions and references opened."""
        found: list[JsonMapping] = []
        waiting = [self.properties.get(key)]
        for _ in range(_MOST_ALTERNATIVES):
            if not waiting:
                break
            schema = waiting.pop()
            if not isinstance(schema, Mapping):
                continue
            union = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
            if isinstance(schema.get("$ref"), str):
                waiting.append(self._referred_to(schema["$ref"]))
            elif isinstance(union, list) and "type" not in schema:
                waiting += union[:_MOST_ALTERNATIVES]
            else:
                found.append(schema)
        return found

    def types(self, key: str) -> set[str]:
        """The JSON types that an argument may have, with integers as numbers. Empty if the schema does not say."""
        types: set[str] = set()
        for schema in self.alternatives(key):
            named = schema.get("type", [])
            types |= {str(name) for name in (named if isinstance(named, list) else [named])}
            values = [schema["const"]] if "const" in schema else schema.get("enum")
            if isinstance(values, list):
                types |= {json_type(value) for value in values}
        return {"number" if name == "integer" else name for name in types}

    def _referred_to(self, reference: str) -> Json:
        schema: Json = self.parameters
        for step in reference.split("/")[1:]:
            schema = schema.get(step) if isinstance(schema, Mapping) else None
        return schema


def json_type(value: Json) -> str:
    return _JSON_TYPES.get(type(value), "object")


def _described(function: Callable[..., object]) -> Json:
    from transformers.utils.chat_template_utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:  # its errors have no base of their own
        raise PromptError(f"a function cannot be offered as a tool: {error}") from None
