"""The body of a request to OpenAI's Responses API, and the chat that it stands for."""

from collections.abc import Mapping
from typing import Literal

from pydantic import Field

from saguaro.chat.template import Chat
from saguaro.codec import fields
from saguaro.codec.bodies import Body, Many, Messages, Object, Variables, check_choice
from saguaro.codec.refusal import Refusal
from saguaro.codec.sampling import ResponseFormat, Sampling
from saguaro.server import history
from saguaro.server.protocols.responses_history import Item, Reasoning, TextOptions, messages
from saguaro.server.protocols.responses_tools import BUILT_IN, Offered, Tool, flat_name, offered_tools

# Open models have no setting for this, so they are asked in words.
_VERBOSITY = {"low": "Keep your answers brief.", "high": "Give thorough, detailed answers."}


class NamedTool(Body, extra="allow"):
    type: str
    namespace: str | None = None
    name: str | None = None

    @property
    def function(self) -> str:
        """Its name to the model."""
        return self.type if self.type in BUILT_IN else flat_name(self.namespace, self.name)


class ToolChoice(NamedTool):
    mode: Literal["auto", "required"] | None = None
    tools: Many[NamedTool] | None = None


class CacheOptions(Body):
    prewarm: bool | None = None


class ContextManagement(Body):
    compact_threshold: int | None = None


class ResponsesBody(Sampling):
    UNSUPPORTED = fields.RESPONSES

    model: str | None = None
    input: str | Messages[Item] | None = Field(None, examples=["Hello"])
    instructions: str | None = None
    tools: Many[Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning: Reasoning | None = None
    text: TextOptions | None = None
    include: Many[str] | None = None
    stream: bool | None = None
    store: bool | None = Field(None, description="False keeps the output from later item references.")
    max_output_tokens: int | None = None
    metadata: Object | None = None
    prompt_cache_options: CacheOptions | None = None
    context_management: Many[ContextManagement] | None = None
    chat_template_kwargs: Variables | None = None

    @property
    def items(self) -> list[Item]:
        return [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input or []

    @property
    def only_warms(self) -> bool:
        """Whether the client wants the prompt cached, and no output."""
        return bool(self.prompt_cache_options and self.prompt_cache_options.prewarm)

    def token_limit(self) -> int | None:
        if self.only_warms:
            return 1
        return super().token_limit() if self.max_output_tokens is None else self.max_output_tokens

    def offered(self) -> dict[str, Offered]:
        loading = (item for item in self.items if item.type in ("additional_tools", "tool_search_output"))
        return offered_tools([*(self.tools or []), *(tool for item in loading for tool in item.tools or [])])

    def effort(self) -> str | None:
        given = (source.reasoning.effort for source in self._latest_first() if source.reasoning)
        return next(filter(None, given), None)

    def answer_format(self) -> ResponseFormat | None:
        given = (source.text.format for source in self._latest_first() if source.text)
        return next(filter(None, given), None)

    def _latest_first(self) -> "list[Item | ResponsesBody]":
        """An update in the history replaces the request's own settings."""
        return [*(item for item in reversed(self.items) if item.type == "configuration_update"), self]

    def check_compaction(self, prompt_tokens: int) -> None:
        """Asking for it changes nothing until it is due."""
        thresholds = [one.compact_threshold for one in self.context_management or [] if one.compact_threshold]
        if prompt_tokens > min(thresholds, default=prompt_tokens):
            message = "context_management: compaction is not supported, and its threshold has been reached"
            raise Refusal(400, message, "context_management")
        if self.items and self.items[-1].type == "compaction_trigger":
            raise Refusal(400, "input: compaction_trigger is not supported", "input")


def as_chat(body: ResponsesBody, items: list[Item], offered: Mapping[str, Offered]) -> Chat:
    chosen, must_call = _choice_of_tools(body.tool_choice, set(offered))
    check_choice(chosen, set(offered), must_call)
    return Chat(
        _conversation(body, items),
        body.chat_template_kwargs,
        [one.as_function(name) for name, one in offered.items()],
        may_call=chosen,
        must_call=must_call,
        one_call=body.parallel_tool_calls is False,
        reasoning_effort=body.effort(),
        has_one_system_message=True,
    )


def _conversation(body: ResponsesBody, items: list[Item]) -> list[Object]:
    made = history.collected(messages(items), "input")
    if not (made or body.instructions):
        raise Refusal(400, "there is nothing to answer: give input or instructions", "input")
    if body.reasoning and body.reasoning.context == "current_turn":
        made = history.without_old_reasoning(made, kept_turns=1)
    texts = [body.instructions, _VERBOSITY.get((body.text and body.text.verbosity) or "")]
    return [*({"role": "system", "content": text} for text in texts if text), *made]


def _choice_of_tools(choice: str | ToolChoice | None, offered: set[str]) -> tuple[set[str], bool]:
    if not isinstance(choice, ToolChoice):
        return set() if choice == "none" else offered, choice == "required"
    if choice.type == "allowed_tools":
        return {one.function for one in choice.tools or [] if one.function}, choice.mode == "required"
    return {choice.function}, True
