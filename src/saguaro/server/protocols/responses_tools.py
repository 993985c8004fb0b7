"""The tools of a request to OpenAI's Responses API. To the model, each that the client runs is a function."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from pydantic import Field

from saguaro.codec import limits
from saguaro.codec.bodies import Body, Many, Name, Object, function_tool, object_schema
from saguaro.codec.refusal import Refusal

# A custom tool takes free text. To the model it is a function of one string.
CUSTOM_ARGUMENT = "input"
_TOP_LEVEL = "functions"  # the namespace of tools that have none

_TEXT = {"type": "string"}
_TEXTS = {"type": "array", "items": _TEXT}
_WHOLE = {"type": "integer"}


class BuiltIn(NamedTuple):
    """A tool that the client runs, and names by its type alone."""

    description: str
    parameters: Object
    field: str  # of the item of a call, which holds the arguments


BUILT_IN = {
    "shell": BuiltIn(
        "Runs shell commands, one after another.",
        object_schema({"commands": _TEXTS, "timeout_ms": _WHOLE}, "commands"),
        "action",
    ),
    "local_shell": BuiltIn(
        "Runs a program. command is its name and its arguments.",
        object_schema({"command": _TEXTS, "working_directory": _TEXT, "timeout_ms": _WHOLE}, "command"),
        "action",
    ),
    "apply_patch": BuiltIn(
        "Creates, updates or deletes a file. Each line of diff starts with + to add it, - to remove it, or a space if "
        "it stays. In an update, the line @@ opens each change.",
        object_schema(
            {"type": _TEXT | {"enum": ["create_file", "update_file", "delete_file"]}, "path": _TEXT, "diff": _TEXT},
            "type",
            "path",
        ),
        "operation",
    ),
    "tool_search": BuiltIn("Finds more tools.", object_schema({"query": _TEXT}), "arguments"),
}


class ToolFormat(Body, extra="allow"):
    syntax: str | None = None
    definition: str | None = None


class Environment(Body, extra="allow"):
    type: str


class Tool(Body, extra="allow"):
    type: str = "function"
    name: Name | None = None
    description: str | None = None
    parameters: Object | None = None
    strict: bool | None = None
    format: ToolFormat | None = None
    tools: "Many[Tool] | None" = Field(None, description="Of a namespace.")
    execution: str | None = Field(None, description="Who runs a tool search.")
    environment: Environment | str | None = Field(None, description="Where a shell runs.")

    @property
    def is_run_by_client(self) -> bool:
        if self.type == "tool_search":
            return self.execution == "client"
        if self.type == "shell" and isinstance(self.environment, Environment):
            return self.environment.type == "local"
        return self.type in ("function", "custom", *BUILT_IN)


class Offered(NamedTuple):
    tool: Tool
    namespace: str | None = None

    def as_function(self, name: str) -> Object:
        tool = self.tool
        if tool.type == "function":
            return function_tool(name, tool.description, tool.parameters, tool.strict)
        if built_in := BUILT_IN.get(tool.type):
            return function_tool(name, tool.description or built_in.description, tool.parameters or built_in.parameters)
        text = {"type": "string", "description": "The tool's input, as plain text."}
        parameters = object_schema({CUSTOM_ARGUMENT: text}, CUSTOM_ARGUMENT)
        match tool.format:
            case ToolFormat(syntax="regex", definition=str(pattern)):
                text["pattern"] = f"^(?:{pattern})$"
                return function_tool(name, tool.description, parameters | {"additionalProperties": False}, strict=True)
            case ToolFormat(syntax=syntax, definition=str(grammar)):
                text["description"] += f" It follows this {syntax} grammar:\n{grammar}"
        return function_tool(name, tool.description, parameters)

    def call_item(self, key: str, arguments: str, is_whole: bool) -> Object:
        """Only a function's arguments are given in part. Half of a patch or a command must not be run."""
        tool = self.tool
        named = {"name": tool.name} | ({"namespace": self.namespace} if self.namespace else {})
        if tool.type == "function":
            return {"type": "function_call", "id": f"fc_{key}", **named, "arguments": arguments}
        if tool.type == "custom":
            text = _custom_input(arguments) if is_whole else ""
            return {"type": "custom_tool_call", "id": f"ctc_{key}", **named, "input": text}
        values = json.loads(arguments) if is_whole else {}
        if tool.type == "local_shell":
            values = {"type": "exec", "command": [], "env": {}} | values
        item = {"type": f"{tool.type}_call", "id": f"bc_{key}", BUILT_IN[tool.type].field: values}
        return item | ({"execution": "client"} if tool.type == "tool_search" else {})


def offered_tools(tools: Iterable[Tool]) -> dict[str, Offered]:
    """By the names that the model sees. Those that only OpenAI's servers can run, such as web search, are left out."""
    offered = {}
    for outer in tools:
        namespace = outer.name if outer.type == "namespace" else None
        for tool in outer.tools or [] if namespace else [outer]:
            if tool.type.startswith("computer"):
                raise Refusal(400, f"tools of the type {tool.type!r:.80} are not supported: they need images", "tools")
            if not tool.is_run_by_client:
                continue
            name = tool.type if tool.type in BUILT_IN else tool.name
            if name is None:
                raise Refusal(400, f"a {tool.type} tool needs a name", "tools")
            offered[flat_name(namespace, name)] = Offered(tool, None if namespace == _TOP_LEVEL else namespace)
    if len(offered) > limits.TOOLS:
        raise Refusal(400, f"there are more than {limits.TOOLS} tools", "tools")
    return offered


def flat_name(namespace: str | None, name: str | None) -> str:
    if namespace in (None, "", _TOP_LEVEL):
        return name or ""
    return f"{namespace}{name}" if str(namespace).endswith("__") else f"{namespace}__{name}"


def _custom_input(arguments: str) -> str:
    """A model may give the one argument another name."""
    values: dict[str, Any] = json.loads(arguments)
    text = values.get(CUSTOM_ARGUMENT, next(iter(values.values())) if len(values) == 1 else None)
    return text if isinstance(text, str) else arguments
