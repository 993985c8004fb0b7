"""What is known of one chat template, and the writing of a prompt with that knowledge."""

import re
from functools import cached_property
from typing import cast

from saguaro.cancellation import checkpoint
from saguaro.chat import fitting, formats, sent_back
from saguaro.chat.capabilities import Capabilities
from saguaro.chat.controls import ControlTokens
from saguaro.chat.conversation import Message, reasoning_of
from saguaro.chat.declarations import Declarations, with_schema_as_text
from saguaro.chat.image_keys import ImageKeys
from saguaro.chat.pairing import paired
from saguaro.chat.splices import Splices
from saguaro.errors import PromptError
from saguaro.json_types import Json, JsonObject
from saguaro.text.tokenizer import Tokenizer

# A token of this shape is a control token, even where a template puts it together from pieces.
_BARRED = re.compile(r"<[|\uff5c].+>")
_WRITES_ASCII = re.compile(r"ensure_ascii\s*=\s*[Tt]rue")
# Some templates go through the whole conversation again for each message. This bounds their time to seconds.
_MAX_WORK = 10_000_000  # in lines of the template that run
_FEW_MESSAGES = 256
# A template that looks up each result's call does about this many times the work of a pair of messages for it.
_LOOKUP_COST = 4
_WORD = "Zqquestion"


class _Refused(PromptError):
    """The template itself has failed."""


class Study:
    def __init__(self, tokenizer: Tokenizer, allow_control_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self.source = str(tokenizer.wrapped.chat_template)
        self.format = formats.format_of(self.source, tokenizer.added_tokens)
        # Fine-tunes differ in which tokens they call special, so any that the template or the format uses counts.
        used = [text for text in tokenizer.added_tokens if _is_used(text, self.source)]
        texts = [] if allow_control_tokens else [*tokenizer.special_tokens, *used, *self.format.tags]
        self.controls = ControlTokens(tokenizer, texts)
        self._capabilities = {with_tools: Capabilities(self._apply, with_tools) for with_tools in (False, True)}
        self._declarations = Declarations(self._capabilities[True])

    @property
    def thinks(self) -> bool:
        """Whether the template knows of reasoning."""
        return self.format.thinking.opening in self.source or self.format.thinking.closing in self.source

    def capabilities(self, with_tools: bool = False) -> Capabilities:
        return self._capabilities[with_tools]

    def masked_prompt(
        self, conversation: list[Message], tools: fitting.Tools, variables: JsonObject, images: ImageKeys
    ) -> str:
        """The prompt, with the control tokens that callers spelt still masked."""
        self._check_size(conversation, self.capabilities(bool(tools)))
        try:
            return self._prompt(conversation, tools, variables, images)
        except _Refused:
            if not tools:
                raise
        return self._prompt(conversation, list(map(with_schema_as_text, tools)), variables, images)

    def _check_size(self, conversation: list[Message], capabilities: Capabilities) -> None:
        calls = [len(message.get("tool_calls", ())) for message in conversation]
        # Each call will have a result.
        count = sum(message["role"] != "tool" for message in conversation) + sum(calls)
        count = max(count, len(conversation))
        pairs = count**2 + _LOOKUP_COST * sum(width**2 for width in calls)
        if count > _FEW_MESSAGES and pairs * capabilities.work_per_pair > _MAX_WORK:
            raise PromptError(
                f"the conversation is too long: this model's chat template is too slow for {count} messages and results"
            )

    def _prompt(
        self, conversation: list[Message], tools: fitting.Tools, variables: JsonObject, images: ImageKeys
    ) -> str:
        splices = Splices()
        is_finished = bool(variables.get("add_generation_prompt"))
        try:
            tools = self._declarations.fit(tools, splices) if tools else []
            conversation, tools, variables = self.controls.mask([conversation, tools, variables])
        except RecursionError:
            raise PromptError("the conversation is nested too deeply") from None
        conversation = [sent_back.with_own_marks(message, self.format, self.controls) for message in conversation]
        conversation = paired(conversation, is_finished)
        if tools:
            variables["tools"] = tools
        if variables.get("continue_final_message") and conversation[-1]["role"] == "assistant":
            return self._continued(conversation, variables, splices, images)
        return self._written(conversation, variables, splices, images)

    def _continued(
        self, conversation: list[Message], variables: JsonObject, splices: Splices, images: ImageKeys
    ) -> str:
        """A template would respace, double or drop the reasoning in the message, so that is put after its prompt."""
        *earlier, last = conversation
        if "tool_calls" in last:
            raise PromptError("a message with tool calls cannot be continued")
        thinking = self.format.thinking
        reasoning = reasoning_of(last)
        text = None if reasoning else self._begun_with_marks(last["content"])
        if text is None:
            prompt = self._written(conversation, variables, splices, images)
            if not self.thinks or reasoning.strip() in prompt:
                return prompt
            text = self.format.write_thinking(reasoning) + last["content"]
        variables = variables | {"add_generation_prompt": True, "continue_final_message": False}
        prompt = self._written(earlier or [{"role": "user", "content": ""}], variables, splices, images)
        before, opening, after = prompt.rpartition(thinking.opening)
        return (before if text and opening and after.strip() in ("", thinking.closing) else prompt) + text

    def _begun_with_marks(self, text: str) -> str | None:
        """The start of a reply as the model would write it, or None if the template can be left to write it."""
        own = self.format
        if own.framing:
            tags = {*own.tags, *formats.tags_in(*own.framing)}
            is_marked = self.controls.unmask(text).startswith(own.thinking.opening)
            return self.controls.unmask_tags(text, tags) if is_marked else None
        if self.thinks and sent_back.reasoning_end(text, own.thinking):
            is_opened = text.lstrip().startswith(own.thinking.opening)
            return text.lstrip() if is_opened else own.thinking.opening + own.thinking.pad + text
        return None if text or self.capabilities().takes_empty_answers else ""

    def _written(self, conversation: list[Message], variables: JsonObject, splices: Splices, images: ImageKeys) -> str:
        tools = variables.get("tools", [])
        capabilities = self.capabilities(bool(tools))
        if variables.get("enable_thinking") is True:
            beside = {name: variables[name][:1] for name in ("tools", "documents") if variables.get(name)}
            if instruction := capabilities.lost_instruction(conversation[0]["role"] == "system", **beside):
                conversation = fitting.with_instruction(conversation, instruction)
        may_think = self.thinks and variables.get("enable_thinking") is not False
        if may_think and any(map(reasoning_of, conversation)) and not capabilities.shows_reasoning:
            conversation = fitting.with_reasoning_as_text(
                conversation, self.format, capabilities.keeps_reasoning_in_content
            )
        conversation = fitting.fit(conversation, tools, capabilities, self.format, splices)
        checkpoint()
        try:
            text = images.rendered(lambda own: self._apply(own, variables), conversation)
        except Exception as error:  # a template is a program, and may raise anything
            reason = self.controls.unmask(f"{error!s:.500}")
            raise _Refused(f"the chat template refused this conversation: {reason}") from None
        return splices.apply(self.controls.unescape(text) if _WRITES_ASCII.search(self.source) else text)

    @cached_property
    def _takes_only_parts(self) -> bool:
        """Some templates of models that see go through a content's parts, and so drop a plain text."""

        def shows(content: Json) -> bool:
            try:
                return _WORD in self._apply_as_given([{"role": "user", "content": content}], {})
            except Exception:  # a template is a program, and may raise anything
                return False

        return not shows(_WORD) and shows([{"type": "text", "text": _WORD}])

    def _apply(self, conversation: list[Message], variables: JsonObject) -> str:
        if self._takes_only_parts:
            conversation = list(map(_in_parts, conversation))
        return self._apply_as_given(conversation, variables)

    def _apply_as_given(self, conversation: list[Message], variables: JsonObject) -> str:
        return cast(str, self._tokenizer.wrapped.apply_chat_template(conversation, **variables, tokenize=False))


def _in_parts(message: Message) -> Message:
    content = message["content"]
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _is_used(token: str, source: str) -> bool:
    return bool(_BARRED.fullmatch(token) or (formats.TAG.fullmatch(token) and token in source))
