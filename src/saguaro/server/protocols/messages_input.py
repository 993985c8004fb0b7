"""The body of a request to Anthropic's Messages API, and the chat that it stands for."""

from typing import ClassVar, Literal

from pydantic import Field

from saguaro.chat.conversation import is_plain_answer
from saguaro.chat.template import Chat
from saguaro.codec import fields
from saguaro.codec.bodies import Body, Effort, Many, Messages, Object, Stops, Tools, Variables, check_choice
from saguaro.codec.refusal import Refusal
from saguaro.codec.sampling import ResponseFormat, Sampling
from saguaro.server import history
from saguaro.server.protocols.messages_history import Content, Turn, messages, parts
from saguaro.server.protocols.messages_tools import Tool

# Claude Code starts its system prompt with this line, which differs between conversations and would spoil the cache.
_BILLING = "x-anthropic-billing-header"
# A budget for thinking is a target, not a limit. These are the smallest budgets that count as each effort.
_EFFORT_BUDGETS = {"high": 16384, "medium": 4096, "low": 0}
# Where an edit that shortens the history names no trigger, the tokens at which Anthropic's first one starts.
_USUAL_TRIGGER_TOKENS = 100_000


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Body):
    type: str
    budget_tokens: int | None = Field(default=None, ge=0)


class OutputConfig(Body):
    UNSUPPORTED: ClassVar[fields.NeutralValues] = {"task_budget": ()}

    effort: Effort | None = None
    format: ResponseFormat | None = None


class Amount(Body):
    type: str
    value: int | None = None


class Edit(Body):
    type: str
    keep: Amount | Literal["all"] | None = None
    trigger: Amount | None = None

    @property
    def clears_thinking(self) -> bool:
        return self.type.startswith("clear_thinking")


class ContextManagement(Body):
    edits: Many[Edit] | None = None


class MessagesBody(Sampling):
    UNSUPPORTED = fields.MESSAGES

    model: str | None = None
    messages: Messages[Turn] = Field(min_length=1, examples=[[{"role": "user", "content": "Hello"}]])
    system: str | Many[Content] | None = None
    tools: Tools[Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: ResponseFormat | None = Field(None, description="The older place of output_config.format.")
    context_management: ContextManagement | None = None
    chat_template_kwargs: Variables | None = None
    stop_sequences: Stops | None = None
    stream: bool | None = None

    @property
    def edits(self) -> list[Edit]:
        return (self.context_management and self.context_management.edits) or []


def as_chat(body: MessagesBody) -> Chat:
    tools, withdrawn = _tools(body)
    offered = {tool["function"]["name"] for tool in tools} - withdrawn
    choice = body.tool_choice or ToolChoice(type="auto")
    chosen = {"none": set(), "tool": {choice.name or ""}}.get(choice.type, offered)
    must_call = choice.type in ("any", "tool")
    check_choice(chosen, offered, must_call)

    conversation = _conversation(body)
    variables: Object = {}
    if conversation and is_plain_answer(conversation[-1]):  # the start of the reply, as the client wants it
        variables["continue_final_message"] = True
    if body.thinking is not None:
        variables["enable_thinking"] = body.thinking.type != "disabled"
    return Chat(
        conversation,
        variables | (body.chat_template_kwargs or {}),
        tools,
        may_call=chosen,
        must_call=must_call,
        one_call=bool(choice.disable_parallel_tool_use),
        reasoning_effort=_effort(body),
        has_one_system_message=True,
    )


def check_edits(body: MessagesBody, prompt_tokens: int) -> None:
    """An edit that would shorten the history changes nothing until its trigger is reached."""
    calls = sum(block.type == "tool_use" for turn in body.messages for block in turn.blocks)
    for edit in body.edits:
        trigger = edit.trigger or Amount(type="input_tokens", value=_USUAL_TRIGGER_TOKENS)
        reached = calls if trigger.type == "tool_uses" else prompt_tokens
        if not edit.clears_thinking and reached > (trigger.value or 0):
            message = f"context_management: {edit.type:.80} is not supported, and its trigger has been reached"
            raise Refusal(400, message, "context_management")


def _conversation(body: MessagesBody) -> list[Object]:
    made = history.collected(messages(body.messages), "messages")
    kept = [edit.keep or Amount(type="thinking_turns", value=1) for edit in body.edits if edit.clears_thinking]
    if turns := [keep.value for keep in kept if isinstance(keep, Amount) and keep.value]:
        # Anthropic counts the assistant's turns, and after a new question the last turn has none yet.
        is_new = bool(made) and made[-1]["role"] == "user"
        made = history.without_old_reasoning(made, min(turns) + is_new)
    system = [{"role": "system", "content": text}] if (text := _system_text(body.system)) else []
    return [*system, *made]


def _system_text(system: str | list[Content] | None) -> str:
    texts = []
    for part in parts(system):
        if "text" not in part:
            raise Refusal(400, f"content of the type {part['type']!r:.80} is not supported; only text is", "system")
        texts.append(part["text"].partition("\n")[2] if part["text"].startswith(_BILLING) else part["text"])
    return "\n".join(filter(None, texts))


def _tools(body: MessagesBody) -> tuple[list[Object], set[str]]:
    """The functions, with those that the history adds, and the names of those that it has withdrawn."""
    tools = list(body.tools or [])
    withdrawn: set[str] = set()
    blocks = (block for turn in body.messages for block in turn.blocks)
    for change in (change for block in blocks for change in block.tool_changes or [block]):
        if change.tool is None:
            continue
        if change.tool.definition is not None:
            tools.append(change.tool.definition)
        name = (change.tool.definition or change.tool).name or ""
        if change.type == "tool_removal":
            withdrawn.add(name)
        else:
            withdrawn.discard(name)
    latest = {tool.name: tool.as_function() for tool in tools if not tool.is_run_by_provider}
    return list(latest.values()), withdrawn


def _effort(body: MessagesBody) -> str | None:
    thinking = body.thinking or Thinking(type="adaptive")
    if thinking.type == "disabled":
        return "none"
    for turn in reversed(body.messages):
        if turn.output_config and turn.output_config.effort:
            return turn.output_config.effort
    if body.output_config and body.output_config.effort:
        return body.output_config.effort
    if thinking.budget_tokens is None:
        return None
    return next(effort for effort, min_tokens in _EFFORT_BUDGETS.items() if thinking.budget_tokens >= min_tokens)
