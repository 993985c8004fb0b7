"""The items of OpenAI's Responses API, as OpenAI-style messages."""

import base64
from collections.abc import Iterator
from typing import Any, Literal

from saguaro.cancellation import checkpoint
from saguaro.codec.bodies import Body, Effort, Many, Object
from saguaro.codec.refusal import Refusal
from saguaro.codec.sampling import ResponseFormat
from saguaro.server.history import AssistantTurn, as_text, function_call, text_part, tool_result
from saguaro.server.protocols.responses_tools import BUILT_IN, CUSTOM_ARGUMENT, Tool, flat_name

# An item of these types holds both a call that the provider ran and its result. These fields are the call's.
_PROVIDER_CALLS = {
    "web_search_call": ("action",),
    "file_search_call": ("queries",),
    "code_interpreter_call": ("code",),
    "image_generation_call": ("revised_prompt",),
    "mcp_call": ("arguments",),
    "mcp_list_tools": ("server_label",),
}
# These have their results in items of their own.
_OTHER_CALLS = ("computer_call", "program", "mcp_approval_request")
# These are read apart: they change the tools or the settings.
_SILENT = ("additional_tools", "configuration_update", "compaction_trigger")
_BOOKKEEPING = {"type", "id", "call_id", "approval_request_id", "caller", "execution", "fingerprint"}
_LOST = "[An earlier part of this conversation is left out here: the server does not have its text]"


class ContentPart(Body, extra="allow"):
    type: str = "input_text"
    text: str | None = None
    refusal: str | None = None
    filename: str | None = None
    file_data: str | None = None
    image_url: str | Object | None = None


class Reasoning(Body, extra="allow"):
    effort: Effort | None = None
    context: str | None = None
    mode: Literal["standard"] | None = None


class TextOptions(Body):
    format: ResponseFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class Item(Body, extra="allow"):
    type: str | None = None
    id: str | None = None
    role: str | None = None
    content: str | Many[ContentPart] | None = None
    summary: Many[ContentPart] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    approval_request_id: str | None = None
    namespace: str | None = None
    name: str | None = None
    arguments: Any = None
    input: str | None = None
    output: str | Many[ContentPart] | ContentPart | None = None
    tools: Many[Tool] | None = None
    reasoning: Reasoning | None = None
    text: TextOptions | None = None

    @property
    def kind(self) -> str:
        """A message and a reference may both leave out their type."""
        return self.type or ("item_reference" if self.id and self.role is None else "message")

    def record(self) -> Object:
        return self.model_dump(exclude_unset=True, exclude=_BOOKKEEPING)


def messages(items: list[Item]) -> Iterator[Object]:
    turn = AssistantTurn()
    for index, item in enumerate(items):
        checkpoint()
        if item.kind in _SILENT or _add_to_turn(turn, item):
            continue
        if item.kind in _PROVIDER_CALLS:
            call, result = _provider_call(item)
            turn.calls.append(call)
            yield from (*turn.take(), result)
        else:
            yield from (*turn.take(), _message(item, index))
    yield from turn.take()


def _add_to_turn(turn: AssistantTurn, item: Item) -> bool:
    """Says whether the item is the assistant's."""
    call_id = item.call_id or item.id or ""
    tool = item.kind.removesuffix("_call")
    if item.kind == "reasoning":
        turn.thoughts.append(_text(item.content) or _text(item.summary) or item.encrypted_content or "")
    elif item.kind == "message" and item.role == "assistant":
        turn.parts += _parts(item.content)
    elif item.kind in ("function_call", "custom_tool_call"):
        arguments = item.arguments if item.kind == "function_call" else {CUSTOM_ARGUMENT: item.input or ""}
        turn.calls.append(function_call(call_id, flat_name(item.namespace, item.name), arguments))
    elif tool in BUILT_IN:
        turn.calls.append(function_call(call_id, tool, item.record().get(BUILT_IN[tool].field)))
    elif item.kind in _OTHER_CALLS:
        turn.calls.append(function_call(call_id, tool, item.record()))
    else:
        return False
    return True


def _provider_call(item: Item) -> tuple[Object, Object]:
    result = item.record()
    arguments = {name: result.pop(name) for name in _PROVIDER_CALLS[item.kind] if name in result}
    if item.kind == "image_generation_call" and result.pop("result", None):
        result["result"] = "an image"
    name = item.name or item.kind.removesuffix("_call")
    call = function_call(item.id or "", name, arguments.get("arguments", arguments))
    return call, tool_result(item.id, as_text(result))


def _message(item: Item, index: int) -> Object:
    if item.kind == "message":
        return {"role": item.role, "content": _parts(item.content) or ""}
    if item.kind in ("compaction", "item_reference"):
        return {"role": "user", "content": _LOST}
    call_id = item.call_id or item.approval_request_id or item.id
    if item.kind in ("function_call_output", "custom_tool_call_output", "computer_call_output"):
        named = {"name": flat_name(item.namespace, item.name)} if item.name else {}
        return tool_result(call_id, _parts(item.output) or "") | named
    if item.kind.endswith("_output") or item.kind == "mcp_approval_response":
        return tool_result(call_id, as_text(item.record()))
    raise Refusal(400, f"input.{index}: items of the type {item.type!r:.80} are not supported", "input")


def _text(content: str | list[ContentPart] | None) -> str:
    return "\n".join(part.get("text", "") for part in _parts(content))


def _parts(content: str | list[ContentPart] | ContentPart | None) -> list[Object]:
    if isinstance(content, str):
        return [text_part(content)]
    return [_part(part) for part in ([content] if isinstance(content, ContentPart) else content or [])]


def _part(part: ContentPart) -> Object:
    for text in (part.text, part.refusal):
        if text is not None:
            return text_part(text)
    if part.type in ("input_image", "computer_screenshot"):
        return {"type": "image_url", "image_url": part.image_url or ""}
    media_type, _, data = (part.file_data or "").partition(";base64,")
    if not media_type.startswith(("data:text/", "data:application/json")):
        return {"type": part.type}
    try:
        text = base64.b64decode(data).decode("utf-8-sig")
    except ValueError:
        return {"type": part.type}
    return text_part(f"<document>\ntitle: {part.filename or ''}\n{text}\n</document>")
