"""The tools that a chat offers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

from saguaro.chat.schema import Schema
from saguaro.errors import PromptError
from saguaro.json_types import Json, JsonMapping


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

    @cached_property
    def schema(self) -> Schema:
        """Of its arguments."""
        return Schema(self.parameters, [self.parameters])


def _described(function: Callable[..., object]) -> Json:
    from transformers.utils.chat_template_utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:  # its errors have no base of their own
        raise PromptError(f"a function cannot be offered as a tool: {error}") from None
