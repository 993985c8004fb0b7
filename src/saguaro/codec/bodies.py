"""What the bodies of all protocols share. Null counts as absent, and unknown fields are let through."""

from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from saguaro.codec import fields, limits
from saguaro.codec.refusal import Refusal

_Item = TypeVar("_Item")
# Checking stops at its first bad item.
Many = Annotated[list[_Item], Field(fail_fast=True)]
Messages = Annotated[list[_Item], Field(max_length=limits.MESSAGES, fail_fast=True)]
Tools = Annotated[list[_Item], Field(max_length=limits.TOOLS, fail_fast=True)]
Object = dict[str, Any]
Variables = Annotated[Object, Field(max_length=limits.TEMPLATE_VARIABLES)]
Stop = Annotated[str, Field(max_length=limits.STOP_CHARACTERS)]
Stops = Annotated[list[Stop], Field(max_length=limits.STOPS, fail_fast=True)]
Name = Annotated[str, Field(min_length=1, max_length=256)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Body(BaseModel):
    model_config = ConfigDict(strict=True)
    # Those of these fields that the body does not declare are refused, unless they have a neutral value.
    UNSUPPORTED: ClassVar[fields.NeutralValues] = {}

    @classmethod
    def read(cls, content: Any) -> Self:
        """From parsed JSON. Raises a Refusal that names the field at fault."""
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            raise _invalid(error) from None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, given: Any) -> Any:
        if not cls.UNSUPPORTED or not isinstance(given, dict):
            return given
        if name := fields.first_unsupported(given, cls.UNSUPPORTED, cls.model_fields):
            raise Refusal(400, f"{name} is not supported", name)
        return given


def function_tool(name: str, description: str | None, parameters: Object | None, strict: bool | None = None) -> Object:
    """In the shape that chat templates expect. It is the same whichever protocol the tool came by."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def object_schema(properties: Object, *required: str) -> Object:
    return {"type": "object", "properties": properties, "required": list(required)}


def check_schemas(schemas: Any, field: str) -> None:
    """Those that are about to become a grammar."""
    if len(str(schemas)) > limits.SCHEMA_CHARACTERS:
        raise Refusal(400, f"{field}: the schema is longer than {limits.SCHEMA_CHARACTERS} characters", field)


def check_choice(chosen: set[str], offered: set[str], must_call: bool) -> None:
    if not chosen <= offered or (must_call and not chosen):
        raise Refusal(400, "tool_choice asks for a tool that is not in tools", "tool_choice")


def _invalid(error: ValidationError) -> Refusal:
    # A field that takes several types has an error for each. The deepest came closest.
    problem = max(error.errors(include_input=False), key=lambda one: (one["type"].endswith("long"), len(one["loc"])))
    path = [str(part) for part in problem["loc"] if str(part).replace("_", "").isalnum()]
    return Refusal(400, f"{'.'.join(path) or 'the body':.200}: {problem['msg']:.500}", path[0] if path else None)
