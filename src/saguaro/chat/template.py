"""A checkpoint's chat template: turns a chat into a prompt, and says how to read the reply."""

import inspect
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, cast

from saguaro.cancellation import checkpoint
from saguaro.chat import fitting, formats
from saguaro.chat.controls import ControlTokens
from saguaro.chat.conversation import Message, normalize
from saguaro.chat.formats import Format, Thinking
from saguaro.chat.habits import Habits
from saguaro.chat.parser import Reading
from saguaro.chat.tools import Tool
from saguaro.errors import PromptError
from saguaro.json_types import Json, JsonMapping, JsonObject
from saguaro.text.tokenizer import Tokenizer

# For each effort, the words to try on a template. The templates that read one know only some of them.
EFFORTS = {
    "none": ("low",),
    "minimal": ("low",),
    "low": ("low",),
    "medium": ("medium",),
    "high": ("high", "xhigh"),
    "xhigh": ("high", "xhigh"),
    "max": ("high", "xhigh"),
}
# The arguments of apply_chat_template that a request may set. The others could swap the template itself.
_OPEN_ARGUMENTS = {"documents", "add_generation_prompt", "continue_final_message"}
# A token of this shape is a control token, even where a template puts it together from pieces.
_BARRED = re.compile(r"<[|\uff5c].+>")
_WRITES_ASCII = re.compile(r"ensure_ascii\s*=\s*[Tt]rue")


@dataclass(frozen=True)
class Chat:
    messages: Json  # as the caller gave them; they are checked when the chat is rendered
    variables: JsonMapping | None = None  # for the template
    tools: Sequence[Json] | None = None
    may_call: Collection[str] | None = None  # the tools that may be called this time; by default, all
    must_call: bool = False
    one_call: bool = False
    reasoning_effort: str | None = None  # one of EFFORTS

    def offered_tools(self) -> list[Tool]:
        """They may also come as one of the template's variables."""
        given = self.tools or (self.variables or {}).get("tools") or []
        if not isinstance(given, list | tuple):
            raise PromptError("tools must be a list")
        return [Tool.read(tool) for tool in given]


@dataclass(frozen=True)
class Rendered:
    text: str
    reading: Reading
    may_think: bool  # the model may open its reasoning itself
    end_ids: frozenset[int] = frozenset()  # tokens that end the turn
    banned_ids: frozenset[int] = frozenset()
    tokens: list[int] = field(default_factory=list)


class _Study(NamedTuple):
    """What is known of one template."""

    source: str
    format: Format
    habits: Habits
    controls: ControlTokens


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, allow_control_tokens: bool = False) -> None:
        self._tokenizer = tokenizer
        self._allow_control_tokens = allow_control_tokens
        self._studied: _Study | None = None

    @property
    def thinks(self) -> bool:
        """Whether the template knows of reasoning."""
        study = self._study()
        return study.format.thinking.opening in study.source or study.format.thinking.closing in study.source

    def render(self, chat: Chat, most_tokens: int | None = None) -> Rendered:
        if not self._tokenizer.has_chat_template:
            raise PromptError("this model has no chat template; give it plain text instead")
        _, model_format, habits, controls = self._study()
        variables = self._variables(chat, habits)
        offered = chat.offered_tools()
        tools = {tool.name: tool for tool in offered if chat.may_call is None or tool.name in chat.may_call}

        # If no tool may be called, the token that opens a call is banned where there is one. The tools can then stay
        # in the prompt, and so the prompt stays in the prefix cache.
        opening_id = self._tokenizer.added_tokens.get(model_format.opening)
        banned = {opening_id} if offered and not tools and opening_id is not None else set()
        shown = [tool.given for tool in offered] if tools or banned else []

        conversation = normalize(chat.messages)
        masked = self._masked_prompt(conversation, shown, variables)
        begun = conversation[-1]["content"] if variables.get("continue_final_message") else ""
        reading = Reading(model_format, tools, continues=bool(begun), one_call=chat.one_call)
        thinking = _open_thinking(reading, masked, begun)
        if thinking is not None and chat.reasoning_effort == "none" and not begun:
            masked += thinking.pad + thinking.closing + thinking.gap
            thinking = None
        has_thought = bool(begun) or masked.rstrip().endswith(model_format.thinking.closing)
        is_switched_off = variables.get("enable_thinking") is False and not model_format.framing
        checkpoint()
        return Rendered(
            controls.unmask(masked),
            replace(reading, open_thinking=thinking),
            may_think=self.thinks and not has_thought and not is_switched_off,
            end_ids=self._ids([habits.turn_end, *model_format.turn_ends]),
            banned_ids=frozenset(banned),
            tokens=controls.encode(masked, most_tokens),
        )

    def _masked_prompt(self, conversation: list[Message], tools: fitting.Tools, variables: JsonObject) -> str:
        source, model_format, habits, controls = self._study()
        try:
            conversation, tools, variables = controls.mask([conversation, tools, variables])
        except RecursionError:
            raise PromptError("the conversation is nested too deeply") from None
        # A reply that is sent back as the model wrote it keeps the marks of its reasoning and its calls.
        own_tags = [] if model_format.framing else list(model_format.tags)
        for message in conversation:
            if message["role"] == "assistant":
                message["content"] = controls.unmask_tags(message["content"], own_tags)
        if tools:
            variables["tools"] = tools if habits.takes_bare_tools else list(map(fitting.filled_in, tools))
        conversation = fitting.fit(conversation, tools, habits, model_format)
        checkpoint()
        try:
            text = self._apply(conversation, variables)
        except Exception as error:  # a template is a program, and may raise anything
            reason = controls.unmask(f"{error!s:.500}")
            raise PromptError(f"the chat template refused this conversation: {reason}") from None
        return controls.unescape(text) if _WRITES_ASCII.search(source) else text

    def _study(self) -> _Study:
        """Studies the template once, and again whenever a program has given the tokenizer another."""
        tokenizer = self._tokenizer
        source = str(tokenizer.wrapped.chat_template)
        if self._studied is None or self._studied.source != source:
            model_format = formats.format_of(source, tokenizer.added_tokens)
            # Fine-tunes differ in which tokens they call special, so any that the template or the format uses counts.
            used = [text for text in tokenizer.added_tokens if _is_used(text, source)]
            texts = [] if self._allow_control_tokens else [*tokenizer.special_tokens, *used, *model_format.tags]
            self._studied = _Study(source, model_format, Habits(self._apply), ControlTokens(tokenizer, texts))
        return self._studied

    def _variables(self, chat: Chat, habits: Habits) -> JsonObject:
        given = {name: value for name, value in (chat.variables or {}).items() if name != "tools"}
        arguments = inspect.signature(self._tokenizer.wrapped.apply_chat_template).parameters
        if reserved := arguments.keys() & (given.keys() - _OPEN_ARGUMENTS):
            raise PromptError(f"chat_template_kwargs cannot set {min(reserved)}")
        if given.get("continue_final_message") and given.get("add_generation_prompt"):
            raise PromptError("continue_final_message and add_generation_prompt cannot both be true")
        variables: JsonObject = {"add_generation_prompt": not given.get("continue_final_message")}
        if chat.reasoning_effort is not None:
            if chat.reasoning_effort not in EFFORTS:
                raise PromptError(f"reasoning_effort must be one of {', '.join(EFFORTS)}")
            variables["enable_thinking"] = chat.reasoning_effort != "none"
            if word := next(filter(habits.takes_effort, EFFORTS[chat.reasoning_effort]), None):
                variables["reasoning_effort"] = word
        return variables | given

    def _apply(self, conversation: list[Message], variables: JsonObject) -> str:
        return cast(str, self._tokenizer.wrapped.apply_chat_template(conversation, **variables, tokenize=False))

    def _ids(self, tags: list[str | None]) -> frozenset[int]:
        ids = (self._tokenizer.token_id(tag) for tag in tags if tag)
        return frozenset(token for token in ids if token is not None)


def _is_used(token: str, source: str) -> bool:
    return bool(_BARRED.fullmatch(token) or (formats.TAG.fullmatch(token) and token in source))


def _open_thinking(reading: Reading, prompt: str, begun: str) -> Thinking | None:
    """The reasoning that the prompt ends in: the template has opened it, or the message that is continued has."""
    for opening, thinking in reading.thinkings.items():
        if prompt.rstrip().endswith(opening):
            return thinking
        if begun.lstrip().startswith(opening) and thinking.closing not in begun:
            return thinking
    return None
