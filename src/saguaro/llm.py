"""The public API, shaped like vLLM's."""

import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any, Self

from saguaro.chat.template import Chat
from saguaro.config import Settings
from saguaro.engine.intake import Prompt, Request
from saguaro.errors import OptionError, SaguaroError
from saguaro.launch.assembly import Assembly, assemble
from saguaro.options import is_whole
from saguaro.request import SamplingParams
from saguaro.results import RequestOutput

Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


class TextStream(Iterator[str]):
    """Pieces of text, as they are verified. Closing it, or dropping it, aborts the request."""

    def __init__(self, request: Request, pieces: Generator[str, None, None]) -> None:
        self._request = request
        self._pieces = pieces

    def __next__(self) -> str:
        return next(self._pieces)

    def close(self) -> None:
        self._pieces.close()

    @property
    def result(self) -> RequestOutput:
        """The output so far, and its statistics."""
        return self._request.result()


class LLM:
    """A target model, and optionally a draft that makes it faster without changing its text.

    docs/usage.md lists the options. Threads may share an LLM; their requests are batched together.
    """

    def __init__(
        self, model: str | os.PathLike[str], draft: str | os.PathLike[str] | None = None, **options: Any
    ) -> None:
        self._assembly: Assembly | None = assemble(Settings(**{"model": model, "draft": draft, **options}))
        self.mode = self._assembly.layout.mode

    def generate(
        self, prompts: str | Sequence[int] | Sequence[str | Sequence[int]], sampling_params: Params = None
    ) -> list[RequestOutput]:
        """Continues each prompt, given as text or as token ids. No chat template is applied."""
        several = isinstance(prompts, list | tuple) and not (prompts and is_whole(prompts[0]))
        each: Sequence[Any] = prompts if several else [prompts]
        return self._run(each, sampling_params)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of several. An output's `message` has its reasoning and tool calls."""
        each = messages if _is_list_of(messages, list | tuple) else [messages]
        return self._run([Chat(one, chat_template_kwargs, tools) for one in each], sampling_params)

    def stream(
        self,
        prompt: str | Sequence[int] | Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> TextStream:
        """Yields the text for one prompt or one conversation."""
        one: Any = Chat(prompt, chat_template_kwargs, tools) if _is_list_of(prompt, Mapping) else prompt
        [request] = self._requests([one], sampling_params)
        if len(request.sequences) > 1:
            raise OptionError("a stream has one sample; use generate or chat for n above 1")
        return TextStream(request, self._parts.driver.pieces(request))

    def get_tokenizer(self) -> Any:
        """The target's tokenizer, as a transformers object."""
        return self._parts.intake.tokenizer.wrapped

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call without parameters uses: the checkpoint's generation config."""
        return self._parts.intake.defaults

    def close(self) -> None:
        """Ends every child process and lets go of the weights."""
        assembly, self._assembly = self._assembly, None
        if assembly is not None:
            assembly.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _parts(self) -> Assembly:
        if self._assembly is None:
            raise SaguaroError("this LLM is closed")
        return self._assembly

    def _requests(self, prompts: Sequence[Prompt], params: Params) -> list[Request]:
        params = self.get_default_sampling_params() if params is None else params
        each: list[Any] = list(params) if isinstance(params, list | tuple) else [params] * len(prompts)
        if not all(isinstance(one, SamplingParams) for one in each) or len(each) != len(prompts):
            raise OptionError(f"give one SamplingParams, or a list with one for each of the {len(prompts)} prompts")
        return self._parts.intake.requests(prompts, each)

    def _run(self, prompts: Sequence[Prompt], params: Params) -> list[RequestOutput]:
        requests = self._requests(prompts, params)
        results = {request: request.result() for request in self._parts.driver.finished(requests)}
        return [results[request] for request in requests]


def _is_list_of(value: Any, kind: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], kind)
