"""A checkpoint's chat template: turns a chat into a prompt, and says how to read the reply."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from saguaro.chat import fitting, formats
from saguaro.chat.conversation import Message, normalize
from saguaro.chat.formats import Format, Thinking
from saguaro.chat.habits import Habits
from saguaro.chat.parser import Reading
from saguaro.chat.tools import Tool
from saguaro.errors import PromptError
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
_OPEN_ARGUMENTS = {"tools", "documents", "add_generation_prompt", "continue_final_message"}


@dataclass(frozen=True)
class Chat:
    messages: Any
    variables: Mapping[str, Any] | None = None  # for the template
    tools: Sequence[Any] | None = None
    may_call: Collection[str] | None = None  # the tools that may be called this time; by default, all
    must_call: bool = False
    one_call: bool = False
    reasoning_effort: str | None = None  # one of EFFORTS


@dataclass(frozen=True)
class Rendered:
    text: str  # it has its special tokens, so no more are added
    reading: Reading
    may_think: bool  # the model may open its reasoning itself
    end_ids: frozenset[int]  # tokens that end the turn
    banned_ids: frozenset[int]


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._studied: tuple[str, Format, Habits] | None = None

    @property
    def thinks(self) -> bool:
        """Whether the template knows of reasoning."""
        source, own, _ = self._study()
        return own.thinking.opening in source or own.thinking.closing in source

    def render(self, chat: Chat) -> Rendered:
        if not self._tokenizer.has_chat_template:
            raise PromptError("this model has no chat template; give it plain text instead")
        _, own, habits = self._study()
        variables = self._variables(chat, habits)
        offered = _read_tools(chat.tools or variables.pop("tools", None))
        tools = {tool.name: tool for tool in offered if chat.may_call is None or tool.name in chat.may_call}

        # Tools that may not be called stay in the prompt, which keeps it in the cache, if a call can be banned.
        opening_id = self._tokenizer.added_tokens.get(own.opening)
        banned = {opening_id} if offered and not tools and opening_id is not None else set()
        shown = [tool.given for tool in offered] if tools or banned else []
        if shown:
            variables["tools"] = shown if habits.takes_bare_tools else list(map(fitting.filled_in, shown))

        conversation = fitting.fit(normalize(chat.messages), shown, habits, own)
        try:
            text = self._apply(conversation, variables)
        except Exception as error:  # a template is a program, and may raise anything
            raise PromptError(f"the chat template refused this conversation: {error!s:.500}") from None

        begun = conversation[-1]["content"] if variables.get("continue_final_message") else ""
        reading = Reading(own, tools, continues=bool(begun), one_call=chat.one_call)
        thinking = _open_thinking(reading, text, begun)
        if thinking is not None and chat.reasoning_effort == "none" and not begun:
            text += thinking.pad + thinking.closing + thinking.gap
            thinking = None
        has_thought = bool(begun) or text.rstrip().endswith(own.thinking.closing)
        is_switched_off = variables.get("enable_thinking") is False and not own.framing
        return Rendered(
            text,
            replace(reading, open_thinking=thinking),
            may_think=self.thinks and not has_thought and not is_switched_off,
            end_ids=self._ids([habits.turn_end, *own.turn_ends]),
            banned_ids=frozenset(banned),
        )

    def _study(self) -> tuple[str, Format, Habits]:
        """Again whenever a program has given the tokenizer another template."""
        source = str(self._tokenizer.wrapped.chat_template)
        if self._studied is None or self._studied[0] != source:
            self._studied = source, formats.format_of(source, self._tokenizer.added_tokens), Habits(self._apply)
        return self._studied

    def _variables(self, chat: Chat, habits: Habits) -> dict[str, Any]:
        given = dict(chat.variables or {})
        arguments = inspect.signature(self._tokenizer.wrapped.apply_chat_template).parameters
        for name in arguments.keys() & given.keys() - _OPEN_ARGUMENTS:
            raise PromptError(f"chat_template_kwargs cannot set {name}")
        if given.get("continue_final_message") and given.get("add_generation_prompt"):
            raise PromptError("continue_final_message and add_generation_prompt cannot both be true")
        variables: dict[str, Any] = {"add_generation_prompt": not given.get("continue_final_message")}
        if chat.reasoning_effort is not None:
            if chat.reasoning_effort not in EFFORTS:
                raise PromptError(f"reasoning_effort must be one of {', '.join(EFFORTS)}")
            variables["enable_thinking"] = chat.reasoning_effort != "none"
            if word := next(filter(habits.takes_effort, EFFORTS[chat.reasoning_effort]), None):
                variables["reasoning_effort"] = word
        return variables | given

    def _apply(self, conversation: list[Message], variables: dict[str, Any]) -> str:
        text: str = self._tokenizer.wrapped.apply_chat_template(conversation, **variables, tokenize=False)
        return text

    def _ids(self, tags: list[str | None]) -> frozenset[int]:
        ids = (self._tokenizer.token_id(tag) for tag in tags if tag)
        return frozenset(token for token in ids if token is not None)


def _read_tools(given: Any) -> list[Tool]:
    if not isinstance(given or [], list | tuple):
        raise PromptError("tools must be a list")
    return [Tool.read(tool) for tool in given or []]


def _open_thinking(reading: Reading, prompt: str, begun: str) -> Thinking | None:
    """The reasoning that the prompt ends in: the template has opened it, or the message that is continued has."""
    for opening, thinking in reading.thinkings.items():
        if prompt.rstrip().endswith(opening):
            return thinking
        if begun.lstrip().startswith(opening) and thinking.closing not in begun:
            return thinking
    return None
