"""OpenAI's chat completions: POST /v1/chat/completions."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field, ValidatorFunctionWrapHandler, WrapValidator

from saguaro.chat.blocks import Block, Event, as_tool_call, joined
from saguaro.chat.parser import ReplyParser
from saguaro.chat.template import Chat
from saguaro.codec import fields
from saguaro.codec.bodies import Body, Effort, Messages, Name, Object, Tools, Variables, check_choice
from saguaro.codec.choices import ChoicesReply, Generation
from saguaro.codec.refusal import Refusal
from saguaro.codec.sampling import ServedModel
from saguaro.engine.input_processor import Request
from saguaro.engine.stepper import Update


class Function(Body):
    name: Name
    parameters: Object | None = None
    strict: bool | None = None


class Tool(Body):
    type: Literal["function"]
    function: Function


def _as_sent(given: Object, check: ValidatorFunctionWrapHandler) -> Object:
    """The template writes a tool's keys in the order that they have, and a model is used to the client's."""
    check(given)
    function = {key: value for key, value in given["function"].items() if value is not None}
    return given | {"function": function}


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: Tools[Tool]


class SomeTools(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class Reasoning(Body):
    effort: Effort | None = None


class Conversation(Body):
    """The fields that make the prompt."""

    tools: Tools[Annotated[Tool, WrapValidator(_as_sent)]] | None = None
    reasoning_effort: Effort | None = None
    reasoning: Reasoning | None = Field(None, description="Where Ollama's clients may put the effort.")
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    documents: Messages[Object] | None = None
    chat_template_kwargs: Variables | None = None

    def chat(self, messages: list[Object]) -> Chat:
        given = {name: getattr(self, name) for name in ("add_generation_prompt", "continue_final_message", "documents")}
        variables = {name: value for name, value in given.items() if value not in (None, [])}
        variables |= self.chat_template_kwargs or {}
        effort = self.reasoning_effort or (self.reasoning.effort if self.reasoning else None)
        return Chat(messages, variables, self.tools, reasoning_effort=effort)


class ToolConversation(Conversation):
    """Those fields, and the ones that say which tools the reply may call."""

    tool_choice: Literal["none", "auto", "required"] | Tool | SomeTools | None = None
    parallel_tool_calls: bool | None = None

    def chat(self, messages: list[Object]) -> Chat:
        chat = replace(super().chat(messages), one_call=self.parallel_tool_calls is False)
        if self.tool_choice is None or self.tool_choice == "auto":
            return chat
        offered = {tool.name for tool in chat.offered_tools()}
        match self.tool_choice:
            case SomeTools(allowed_tools=allowed):
                chosen, must_call = {tool.function.name for tool in allowed.tools}, allowed.mode == "required"
            case Tool(function=function):
                chosen, must_call = {function.name}, True
            case "none":
                chosen, must_call = set(), False
            case "required":
                chosen, must_call = offered, True
        check_choice(chosen, offered, must_call)
        return replace(chat, may_call=chosen, must_call=must_call)


class ChatCompletion(Generation, ToolConversation):
    UNSUPPORTED = fields.GENERATION

    messages: Messages[Object] = Field(examples=[[{"role": "user", "content": "Hello"}]])
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    return_prompt_text: bool | None = None


def prepare(body: ChatCompletion, model: ServedModel) -> "ChatReply":
    if body.top_logprobs and not body.logprobs:
        raise Refusal(400, "top_logprobs needs logprobs to be true", "top_logprobs")
    chat = replace(body.chat(body.messages), special_tokens=bool(body.add_special_tokens))
    logprobs = (body.top_logprobs or 0) if body.logprobs else None
    params = body.params(model, n=body.n, logprobs=logprobs, prompt_logprobs=body.prompt_logprobs)
    [request] = model.requests([chat], params, must_fit=body.token_limit())
    return ChatReply(request, body, model)


class ChatReply(ChoicesReply):
    ID = "chatcmpl"
    WHOLE = "chat.completion"
    CHUNK = "chat.completion.chunk"

    def __init__(self, request: Request, body: ChatCompletion, model: ServedModel) -> None:
        super().__init__([request], body, model)
        assert request.reading is not None
        self._parsers = [ReplyParser(request.reading) for _ in self.sequences]
        self._opened_calls = [0] * len(self.sequences)
        self._returns_prompt = body.return_prompt_text

    def is_costly(self, update: Update) -> bool:
        return not self._has_begun and bool(self._returns_ids or self._scores_prompt)

    def _about_prompt(self) -> Object:
        ids = {"prompt_token_ids": self.sequences[0].prompt} if self._returns_ids else {}
        text = {"prompt_text": self.requests[0].text} if self._returns_prompt else {}
        # A stream's first chunk may belong to any sample, and only that one is sure to have read the prompt.
        reader = max(range(len(self.sequences)), key=lambda index: len(self.sequences[index].prompt_logprobs))
        return {**ids, **text, **self._prompt_scores(reader)}

    def _choice(self, update: Update) -> Object:
        parser = self._parsers[update.index]
        parser.feed(update.text, last=True)
        calls = [as_tool_call(block) for block in parser.blocks if block.kind == "call"]
        message = {"role": "assistant", "refusal": None, "content": None if calls else ""}
        message |= _fields(joined(parser.blocks, "text"), joined(parser.blocks, "reasoning"), calls)
        return {**self._about(update), "message": message}

    def _deltas(self, update: Update) -> list[Object]:
        events = self._parsers[update.index].feed(update.text, update.finished)
        texts = {"text": "", "reasoning": ""}
        calls: dict[Block, Object] = {}
        for event in events:
            if event.block.kind == "call":
                self._add_to_call(calls, event, update.index)
            else:
                texts[event.block.kind] += event.text
        choice = {**self._about(update), "delta": _fields(texts["text"], texts["reasoning"], list(calls.values()))}
        if update.tokens.start:
            return [choice]
        # The openai client counts twice any logprobs that come in a choice's first chunk.
        role = {"role": "assistant", "content": ""}
        return [{"index": update.index, "delta": role, "finish_reason": None, "logprobs": None}, choice]

    def _add_to_call(self, calls: dict[Block, Object], event: Event, sample: int) -> None:
        """A call's id and name are sent once, and its arguments as they come."""
        if event.step == "open":
            function = {"name": event.block.name, "arguments": ""}
            calls[event.block] = {
                "index": self._opened_calls[sample],
                **as_tool_call(event.block),
                "function": function,
            }
            self._opened_calls[sample] += 1
        elif event.step == "grow":
            unopened = {"index": self._opened_calls[sample] - 1, "function": {"arguments": ""}}
            calls.setdefault(event.block, unopened)["function"]["arguments"] += event.text

    def _about(self, update: Update) -> Object:
        """All of a choice but its text."""
        sequence = self.sequences[update.index]
        choice = {**self._ending(update), **self._token_ids(update.index, update.tokens), "logprobs": None}
        blocks = self._parsers[update.index].blocks
        if choice["finish_reason"] == "stop" and any(block.is_whole_call for block in blocks):
            choice["finish_reason"] = "tool_calls"
        if sequence.params.logprobs is not None:
            choice["logprobs"] = {"content": self._logprobs.entries(sequence, update.tokens), "refusal": None}
        return choice


def _fields(text: str, reasoning: str, calls: list[Object]) -> Object:
    # Clients differ in which name they read the reasoning under.
    named = {"content": text, "reasoning": reasoning, "reasoning_content": reasoning, "tool_calls": calls}
    return {key: value for key, value in named.items() if value}
