"""What every protocol needs in order to turn a body into the engine's requests, and to answer with their output."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from starlette.responses import Response

from saguaro.chat.template import Chat
from saguaro.codec import limits
from saguaro.codec.bodies import check_schemas
from saguaro.codec.refusal import Overflow, Refusal
from saguaro.codec.replies import Reply
from saguaro.codec.sampling import ServedModel
from saguaro.engine.input_processor import Prompt, Request
from saguaro.errors import PromptTooLong
from saguaro.request import SamplingParams
from saguaro.server.async_engine import AsyncEngine
from saguaro.server.delivery import Delivery
from saguaro.server.parsing import check_calls
from saguaro.server.settings import ListedModel, chosen

# About what one entry of a logit_bias takes in JSON.
_BIAS_CHARACTERS = 16


@dataclass(frozen=True)
class Service(ServedModel):
    """The model as the server has it: shared between clients, and so with limits on what each may ask."""

    model: ListedModel
    async_engine: AsyncEngine

    def named(self, name: str | None) -> "Service":
        """Itself, or with the adapter that a request names as its model."""
        adapter = chosen([self.model], name).adapter_called(name)
        return replace(self, name=adapter, defaults=replace(self.defaults, lora_name=adapter)) if adapter else self

    def has_default(self, name: str) -> bool:
        """Whether the operator or the checkpoint has set that field of SamplingParams."""
        return name in self.model.sampling or name in self.input_processor.recommended

    def respond(self, model: str | None, prepare: Callable[["Service"], Reply]) -> Response:
        service = self.named(model)
        self.async_engine.check_queue(1)
        return Delivery(prepare(service), self.async_engine)

    def tokenize(self, prompt: str | Chat, special_tokens: bool = True) -> list[int]:
        """The tokens that a request would have, whether or not they fit the context."""
        try:
            if isinstance(prompt, Chat):
                _check_size(prompt)
                tokens = self.input_processor.render(prompt, limits.TOKENIZED).tokens
            else:
                tokens = self.input_processor.tokenizer.encode(prompt, special_tokens, limits.TOKENIZED)
            if len(tokens) <= limits.TOKENIZED:
                return tokens
        except PromptTooLong:
            pass
        raise Refusal(400, f"the text has more than {limits.TOKENIZED} tokens", "prompt")

    def requests(self, prompts: list[Prompt], params: SamplingParams, must_fit: int | None = None) -> list[Request]:
        self._check_before_expanding(prompts, params)
        scores = 0 if params.prompt_logprobs is None else params.prompt_logprobs + 1
        requests: list[Request] = []
        tokens = 0
        for request in self.input_processor.each_request(prompts, [params] * len(prompts)):
            length, limit = len(request.sequences[0].prompt), self.input_processor.max_length
            if length + (must_fit or 0) > limit:
                raise Overflow(length, limit, f"the prompt has {length} and max_tokens is {must_fit}", "max_tokens")
            tokens += length * params.n
            if tokens > limits.PROMPT_TOKENS:
                raise Refusal(400, f"the prompts' tokens times n are more than {limits.PROMPT_TOKENS}", "prompt")
            if tokens * scores > limits.SCORES:
                raise Refusal(400, f"the prompts' tokens would get more than {limits.SCORES} logprobs", "logprobs")
            requests.append(request)
        return requests

    def _check_before_expanding(self, prompts: list[Prompt], params: SamplingParams) -> None:
        if len(prompts) * params.n > limits.SEQUENCES:
            raise Refusal(400, f"the prompts times n make more than {limits.SEQUENCES} sequences", "prompt")
        self.async_engine.check_queue(len(prompts) * params.n)
        shared = sum(map(len, params.stop or ())) + _BIAS_CHARACTERS * len(params.logit_bias or ())
        shared += len(str(params.structured_outputs))
        if len(prompts) * shared > limits.SHARED_CHARACTERS:
            raise Refusal(400, "too many prompts for stops, a logit_bias or a schema of this size", "prompt")
        for chat in prompts:
            if isinstance(chat, Chat):
                _check_size(chat)
                tools = chat.offered_tools()
                if chat.must_call or params.structured_outputs or any(tool.strict for tool in tools):
                    check_schemas([tool.parameters for tool in tools], "tools")


def _check_size(chat: Chat) -> None:
    """These can also come by ways that the limits on a body's own fields do not see."""
    check_calls(chat.messages)
    variables = chat.variables or {}
    for name, given, limit in (
        ("tools", chat.tools or variables.get("tools"), limits.TOOLS),
        ("documents", variables.get("documents"), limits.MESSAGES),
    ):
        if isinstance(given, list) and len(given) > limit:
            raise Refusal(400, f"there are more than {limit} {name}", name)
