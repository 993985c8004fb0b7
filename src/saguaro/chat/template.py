"""A checkpoint's chat template: turns a chat into a prompt, and says how to read the reply."""

import inspect
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from saguaro.cancellation import checkpoint
from saguaro.chat import sent_back
from saguaro.chat.capabilities import SWITCHES, Capabilities
from saguaro.chat.conversation import normalize
from saguaro.chat.fitting import fit_documents
from saguaro.chat.formats import ThinkingMarks
from saguaro.chat.image_keys import ImageKeys
from saguaro.chat.reading import Reading
from saguaro.chat.study import Study
from saguaro.chat.tools import Tool
from saguaro.chat.turns import with_one_system_message
from saguaro.errors import PromptError, PromptTooLong
from saguaro.json_types import Json, JsonMapping, JsonObject
from saguaro.text.tokenizer import Tokenizer
from saguaro.vision.reader import ImageReader, Located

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


@dataclass(frozen=True)
class Chat:
    messages: Json  # as the caller gave them; they are checked when the chat is rendered
    variables: JsonMapping | None = None  # for the template
    tools: Sequence[Json] | None = None
    may_call: Collection[str] | None = None  # the tools that may be called this time; by default, all
    must_call: bool = False
    one_call: bool = False
    reasoning_effort: str | None = None  # one of EFFORTS
    context: Sequence[int] = ()  # tokens of earlier turns, which go before the prompt's
    special_tokens: bool = False  # the tokenizer adds its own, before those of the template
    # Leading ones are merged, and a later one becomes the user's words. Agents put them all through a history, and
    # moving them to the top would spoil the prefix cache.
    has_one_system_message: bool = False

    def with_system(self, text: str | None) -> "Chat":
        """Gives it that system message, unless it opens with one or goes on from earlier turns."""
        match self.messages:
            case [{"role": role}, *_] if text and not self.context and role not in ("system", "developer"):
                return replace(self, messages=[{"role": "system", "content": text}, *self.messages])
        return self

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
    images: Sequence[Located] = ()


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, allow_control_tokens: bool = False) -> None:
        self._tokenizer = tokenizer
        self._allow_control_tokens = allow_control_tokens
        self._studied: Study | None = None

    @property
    def thinks(self) -> bool:
        """Whether the template knows of reasoning."""
        return self._study().thinks

    def render(self, chat: Chat, max_tokens: int | None = None, reader: ImageReader | None = None) -> Rendered:
        if not self._tokenizer.has_chat_template:
            raise PromptError(
                "this model has no chat template; give one with chat_template (--chat-template), or send plain text"
            )
        _check_count(chat.messages, max_tokens)
        study = self._study()
        own = study.format
        offered = {tool.name: tool for tool in chat.offered_tools()}
        tools = {name: tool for name, tool in offered.items() if chat.may_call is None or name in chat.may_call}

        # If no tool may be called, the token that opens a call is banned where there is one. The tools can then stay
        # in the prompt, and so the prompt stays in the prefix cache.
        opening_id = self._tokenizer.added_tokens.get(own.opening)
        banned = {opening_id} if offered and not tools and opening_id is not None else set()
        shown = [tool.given for tool in offered.values()] if tools or banned else []

        capabilities = study.capabilities(with_tools=bool(shown))
        variables = self._variables(chat, capabilities)
        images = ImageKeys(reader)
        conversation = normalize(images.put_in(chat.messages))
        if chat.has_one_system_message:
            conversation = with_one_system_message(conversation)
        end = len(conversation) - bool(variables.get("continue_final_message"))
        conversation[:end] = sent_back.taken_apart(conversation[:end], Reading(own, offered), capabilities)
        masked = study.masked_prompt(conversation, shown, variables, images)
        begun = conversation[-1]["content"] if variables.get("continue_final_message") else ""
        withheld = frozenset(offered.keys() - tools.keys())
        reading = Reading(
            own, tools, continues=bool(begun), one_call=chat.one_call, thinks=study.thinks, withheld=withheld
        )
        thinking = _open_thinking(reading, masked, begun)
        is_switched_off = variables.get("enable_thinking") is False and not own.framing
        if is_switched_off and variables["add_generation_prompt"]:
            masked += _end_of_reasoning(study, thinking, masked)
            thinking = None
        has_thought = bool(begun) or masked.rstrip().endswith(own.thinking.closing)
        checkpoint()
        # Ollama's files of Gemma 3 lack the token of an image's positions, which is never looked up anyway.
        text, own_tokens, located = images.encoded(
            masked,
            lambda part: study.controls.encode(part, max_tokens),
            lambda name: self._tokenizer.token_id(name) or 0,
            max_tokens,
        )
        tokens = (self._tokenizer.encode("") if chat.special_tokens else []) + self._after(chat.context, own_tokens)
        return Rendered(
            study.controls.unmask(text),
            replace(reading, open_thinking=thinking),
            may_think=study.thinks and not has_thought and not is_switched_off,
            end_ids=self._ids([study.capabilities().turn_end, *own.turn_ends]),
            banned_ids=frozenset(banned),
            tokens=tokens,
            images=[image.moved(len(tokens) - len(own_tokens)) for image in located],
        )

    def _study(self) -> Study:
        """Studies the template once, and again whenever a program has given the tokenizer another."""
        if self._studied is None or self._studied.source != str(self._tokenizer.wrapped.chat_template):
            self._studied = Study(self._tokenizer, self._allow_control_tokens)
        return self._studied

    def _variables(self, chat: Chat, capabilities: Capabilities) -> JsonObject:
        given = {name: value for name, value in (chat.variables or {}).items() if name != "tools"}
        arguments = inspect.signature(self._tokenizer.wrapped.apply_chat_template).parameters
        if reserved := arguments.keys() & (given.keys() - _OPEN_ARGUMENTS):
            raise PromptError(f"chat_template_kwargs cannot set {min(reserved)}")
        if given.get("continue_final_message") and given.get("add_generation_prompt"):
            raise PromptError("continue_final_message and add_generation_prompt cannot both be true")
        if given.get("documents"):
            given["documents"] = fit_documents(given["documents"], capabilities)
        variables = {"add_generation_prompt": not given.get("continue_final_message")}
        return variables | _reasoning_variables(chat.reasoning_effort, given, capabilities) | given

    def _after(self, context: Sequence[int], tokens: list[int]) -> list[int]:
        """The token that starts a text is not repeated, unless the template opens every turn with it."""
        start = self._tokenizer.wrapped.bos_token_id
        if context and tokens[:1] == [start] and tokens.count(start) == 1:
            tokens = tokens[1:]
        return [*context, *tokens]

    def _ids(self, tags: list[str | None]) -> frozenset[int]:
        ids = (self._tokenizer.token_id(tag) for tag in tags if tag)
        return frozenset(token for token in ids if token is not None)


def _check_count(messages: Json, max_tokens: int | None) -> None:
    """A quick refusal, since a message takes a token at the least."""
    if isinstance(messages, list | tuple) and max_tokens is not None and len(messages) > max_tokens:
        reason = f"the prompt is too long: it has {len(messages)} messages, and the limit is {max_tokens} tokens"
        raise PromptTooLong(reason).measuring(None, max_tokens)


def _reasoning_variables(effort: str | None, given: JsonMapping, capabilities: Capabilities) -> JsonObject:
    """Whichever way a request switches reasoning, the template hears of it under the names that it reads."""
    if effort is not None and effort not in EFFORTS:
        raise PromptError(f"reasoning_effort must be one of {', '.join(EFFORTS)}")
    switched = (given[name] for name in SWITCHES if isinstance(given.get(name), bool))
    is_on = next(switched, None if effort is None else effort != "none")
    if is_on is None:
        return {}
    variables: JsonObject = dict.fromkeys(["enable_thinking", *capabilities.switches], is_on)
    efforts = EFFORTS[effort] if effort else () if is_on or capabilities.switches else EFFORTS["none"]
    if word := next(filter(capabilities.takes_effort, efforts), None):
        variables["reasoning_effort"] = word
    return variables


def _end_of_reasoning(study: Study, opened: ThinkingMarks | None, prompt: str) -> str:
    """What keeps a model from reasoning whose template has no switch for it."""
    own = study.format.thinking
    if opened is not None:
        return opened.pad + opened.closing + opened.gap
    if study.capabilities().switches or own.opening not in study.source or prompt.rstrip().endswith(own.closing):
        return ""
    return study.format.write_thinking("")


def _open_thinking(reading: Reading, prompt: str, begun: str) -> ThinkingMarks | None:
    """The reasoning that the prompt ends in: the template has opened it, or the message that is continued has."""
    for opening, thinking in reading.thinkings.items():
        if prompt.rstrip().endswith(opening):
            return thinking
        if begun.lstrip().startswith(opening) and thinking.closing not in begun:
            return thinking
    return None
