"""The body of a request to OpenAI's Responses API, and the chat that it stands for."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal, NamedTuple

from pydantic import Field

from saguaro.chat.conversation import normalize
from saguaro.chat.fitting import with_one_system_message
from saguaro.chat.template import Chat
from saguaro.server import limits
from saguaro.server.bodies import (
    Body,
    Effort,
    Many,
    Messages,
    Name,
    Object,
    Variables,
    check_choice,
    function_call,
    function_tool,
)
from saguaro.server.protocols.choices import ResponseFormat
from saguaro.server.refusal import Refusal

# A custom tool takes free text. To the model it is a function of one string.
CUSTOM_ARGUMENT = "input"
_TOP_LEVEL = "functions"  # the namespace of tools that have none


class ToolFormat(Body):
    syntax: str | None = None
    definition: str | None = None


class Tool(Body):
    type: str
    name: Name | None = None
    description: str | None = None
    parameters: Object | None = None
    strict: bool | None = None
    format: ToolFormat | None = None
    tools: "Many[Tool] | None" = Field(None, description="Of a namespace.")


class Part(Body):
    type: str = "input_text"
    text: str | None = None
    refusal: str | None = None


class Item(Body):
    type: str = "message"
    role: str | None = None
    content: str | Many[Part] | None = None
    summary: Many[Part] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    namespace: str | None = None
    name: str | None = None
    arguments: str | Object | None = None
    input: str | None = None
    output: str | Many[Part] | None = None
    tools: Many[Tool] | None = None


class Chosen(Body):
    type: str
    namespace: str | None = None
    name: str | None = None


class ToolChoice(Chosen):
    mode: Literal["auto", "required"] | None = None
    tools: Many[Chosen] | None = None


class Reasoning(Body):
    effort: Effort | None = None


class TextOptions(Body):
    format: ResponseFormat | None = None


class ResponsesBody(Body):
    # The server keeps nothing between requests, so a client has to send the whole conversation.
    UNSUPPORTED: ClassVar[Mapping[str, Any]] = {
        "background": False,
        "conversation": None,
        "previous_response_id": None,
        "prompt": None,
        "top_logprobs": 0,
        "truncation": "disabled",
    }

    model: str | None = None
    input: str | Messages[Item] = Field(examples=["Hello"])
    instructions: str | None = None
    tools: Many[Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning: Reasoning | None = None
    text: TextOptions | None = None
    include: Many[str] | None = None
    stream: bool | None = None
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    chat_template_kwargs: Variables | None = None

    @property
    def items(self) -> list[Item]:
        return [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input


class Offered(NamedTuple):
    tool: Tool
    namespace: str | None


def offered_tools(body: ResponsesBody) -> dict[str, Offered]:
    """By the names that the model sees. Those that only OpenAI's servers can run, such as web search, are left out."""
    added = [tool for item in body.items if item.type == "additional_tools" for tool in item.tools or []]
    offered = {}
    for outer in [*(body.tools or []), *added]:
        namespace = outer.name if outer.type == "namespace" else None
        for tool in outer.tools or [] if namespace else [outer]:
            if tool.type not in ("function", "custom"):
                continue
            if tool.name is None:
                raise Refusal(400, f"a {tool.type} tool needs a name", "tools")
            offered[_flat_name(namespace, tool.name)] = Offered(tool, None if namespace == _TOP_LEVEL else namespace)
    if len(offered) > limits.TOOLS:
        raise Refusal(400, f"there are more than {limits.TOOLS} tools", "tools")
    return offered


def as_chat(body: ResponsesBody, offered: Mapping[str, Offered]) -> Chat:
    chosen, must_call = _choice_of_tools(body.tool_choice, set(offered))
    check_choice(chosen, set(offered), must_call)
    instructions = [{"role": "system", "content": body.instructions}] if body.instructions else []
    return Chat(
        with_one_system_message(normalize([*instructions, *_messages(body.items)])),
        body.chat_template_kwargs,
        [_as_function(name, one.tool) for name, one in offered.items()],
        may_call=chosen,
        must_call=must_call,
        one_call=body.parallel_tool_calls is False,
        reasoning_effort=body.reasoning.effort if body.reasoning else None,
    )


def _flat_name(namespace: str | None, name: str | None) -> str:
    if namespace in (None, "", _TOP_LEVEL):
        return name or ""
    return f"{namespace}{name}" if str(namespace).endswith("__") else f"{namespace}__{name}"


def _as_function(name: str, tool: Tool) -> Object:
    if tool.type == "function":
        return function_tool(name, tool.description, tool.parameters, tool.strict)
    text = {"type": "string", "description": "The tool's input, as plain text."}
    if tool.format is not None and tool.format.definition:
        text["description"] += f" It follows this {tool.format.syntax} grammar:\n{tool.format.definition}"
    parameters = {"type": "object", "properties": {CUSTOM_ARGUMENT: text}, "required": [CUSTOM_ARGUMENT]}
    return function_tool(name, tool.description, parameters)


def _choice_of_tools(choice: str | ToolChoice | None, offered: set[str]) -> tuple[set[str], bool]:
    if not isinstance(choice, ToolChoice):
        return set() if choice == "none" else offered, choice == "required"
    if choice.type == "allowed_tools":
        return {
            _flat_name(one.namespace, one.name) for one in choice.tools or [] if one.name
        }, choice.mode == "required"
    return {_flat_name(choice.namespace, choice.name)}, True


def _messages(items: list[Item]) -> Iterator[Object]:
    """Reasoning, text and calls that follow each other are one turn of the assistant's."""
    turn = _Turn()
    for index, item in enumerate(items):
        if item.type == "additional_tools" or turn.add(item):
            continue
        yield from turn.message()
        turn = _Turn()
        if item.type == "message":
            yield {"role": item.role, "content": _text(item.content)}
        elif item.type in ("function_call_output", "custom_tool_call_output"):
            yield {"role": "tool", "tool_call_id": item.call_id, "content": _text(item.output)}
        else:
            raise Refusal(400, f"input.{index}: items of the type {item.type!r:.80} are not supported", "input")
    yield from turn.message()


class _Turn:
    def __init__(self) -> None:
        self._thoughts: list[str] = []
        self._texts: list[str] = []
        self._calls: list[Object] = []

    def add(self, item: Item) -> bool:
        """Says whether the item is the assistant's."""
        if item.type == "reasoning":
            self._thoughts.append(_text(item.content) or _text(item.summary) or item.encrypted_content or "")
        elif item.type == "message" and item.role == "assistant":
            self._texts.append(_text(item.content))
        elif item.type in ("function_call", "custom_tool_call"):
            arguments = item.arguments if item.type == "function_call" else {CUSTOM_ARGUMENT: item.input or ""}
            self._calls.append(function_call(item.call_id or "", _flat_name(item.namespace, item.name), arguments))
        else:
            return False
        return True

    def message(self) -> Iterator[Object]:
        if self._thoughts or self._texts or self._calls:
            content, reasoning = "\n".join(self._texts), "\n".join(self._thoughts)
            yield {"role": "assistant", "content": content, "reasoning": reasoning or None, "tool_calls": self._calls}


def _text(content: str | list[Part] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    for part in content:
        if part.text is None and part.refusal is None:
            raise Refusal(400, f"content of the type {part.type!r:.80} is not supported; only text is", "input")
    return "\n".join(part.text or part.refusal or "" for part in content)
