"""The turns and blocks of Anthropic's Messages API, as OpenAI-style messages."""

from collections.abc import Iterator
from typing import Any, Literal

from saguaro.cancellation import checkpoint
from saguaro.chat.images import base64_part, image_part
from saguaro.codec.bodies import Body, Effort, Many, Object
from saguaro.server.history import AssistantTurn, as_text, function_call, text_part, tool_result
from saguaro.server.protocols.messages_tools import Tool

# These say nothing to the model. The tools that some of them change are read apart.
_SILENT = ("tool_addition", "tool_removal", "mcp_tool_listing", "fallback")
# The chat layer puts a note in the place of these.
_UNREADABLE = ("document", "container_upload")


class ChangedTool(Body):
    name: str | None = None
    definition: Tool | None = None


class Content(Body, extra="allow"):
    """A block of any type, or a document's source."""

    type: str
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    content: "str | Many[Content] | Content | None" = None
    is_error: bool | None = None
    status: str | None = None
    source: "str | Content | None" = None
    data: str | None = None
    title: str | None = None
    context: str | None = None
    tool_name: str | None = None
    tool: ChangedTool | None = None
    tool_changes: "Many[Content] | None" = None


class TurnConfig(Body):
    effort: Effort | None = None


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Many[Content] = ""
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: TurnConfig | None = None

    @property
    def blocks(self) -> list[Content]:
        return [Content(type="text", text=self.content)] if isinstance(self.content, str) else self.content


def messages(turns: list[Turn]) -> Iterator[Object]:
    last_user = max((place for place, turn in enumerate(turns) if turn.role == "user"), default=0)
    first = max((place for place, turn in enumerate(turns) if any(map(_is_summary, turn.blocks))), default=0)
    for place, turn in enumerate(turns[first:], first):
        checkpoint()
        if turn.role == "assistant":
            yield from _assistants(turn)
        elif turn.clear_at != "next_user_message" or place > last_user:
            yield from _others(turn)


def _is_summary(block: Content) -> bool:
    """It stands for all the turns before it. One without content is a compaction that failed."""
    return block.type == "compaction" and bool(block.content)


def _assistants(turn: Turn) -> Iterator[Object]:
    """The tools that the provider ran have their calls and their results within this one turn."""
    said = AssistantTurn()
    for block in turn.blocks:
        if block.type.endswith("tool_use"):
            said.calls.append(function_call(block.id or "", block.name or "", block.input))
        elif block.type.endswith("thinking"):
            said.thoughts.append(block.thinking or "")
        elif block.type.endswith("tool_result"):
            yield from said.take()
            yield _result(block)
        elif _is_summary(block):
            said = AssistantTurn()
            yield {"role": "user", "content": parts([block])}
        else:
            said.parts += parts([block])
    yield from said.take()


def _others(turn: Turn) -> Iterator[Object]:
    """A user's turn holds the tools' results, and each of those is a message of its own."""
    said: list[Object] = []
    for block in turn.blocks:
        if block.type.endswith("tool_result"):
            yield _result(block)
        else:
            said += parts([block])
    if said and (turn.role == "user" or turn.content):
        yield {"role": turn.role, "content": said}


def _result(block: Content) -> Object:
    content = parts(block.content)
    label = "Error: " if block.is_error or block.status == "failed" else ""
    if block.status == "running":
        label = "Still running: "
    if label and content and "text" in content[0]:
        content[0] = text_part(label + content[0]["text"])
    elif label:
        content.insert(0, text_part(label))
    return tool_result(block.tool_use_id, content or "")


def parts(content: str | list[Content] | Content | None) -> list[Object]:
    if isinstance(content, str):
        return [text_part(content)]
    blocks = [content] if isinstance(content, Content) else content or []
    return [part for block in blocks for part in _parts_of(block)]


def _parts_of(block: Content) -> list[Object]:
    match block:
        case Content(text=str(text)):
            return [text_part(text)]
        case Content(type="document", source=Content(type="text" | "content") as source):
            return _quoted("document", parts(source.data or source.content), title=block.title, context=block.context)
        case Content(type="image", source=Content(type="base64", data=str(data))):
            return [base64_part(data)]
        case Content(type="image"):
            return [image_part("")]
        case Content(type="search_result", source=str(source)):
            return _quoted("search_result", parts(block.content), title=block.title, source=source)
        case Content(type="compaction"):
            return _quoted("summary_of_the_conversation", parts(block.content)) if block.content else []
        case Content(type="tool_reference"):
            return [{"type": block.type, "tool_name": block.tool_name}]
    if block.type in _SILENT:
        return []
    if block.type in _UNREADABLE:
        return [{"type": block.type}]
    return [text_part(as_text(block.model_dump(exclude_unset=True)))]


def _quoted(tag: str, content: list[Object], **about: str | None) -> list[Object]:
    """The tags set it apart from the user's own words."""
    head = [f"<{tag}>", *(f"{name}: {value}" for name, value in about.items() if value)]
    return [text_part("\n".join(head)), *content, text_part(f"</{tag}>")]
