"""The public API, shaped like vLLM's."""

import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from types import UnionType
from typing import TYPE_CHECKING, Any, cast

from saguaro.chat.template import Chat
from saguaro.config import Settings
from saguaro.engine.input_processor import Prompt, Request
from saguaro.errors import OptionError, SaguaroError
from saguaro.json_types import Json, JsonMapping
from saguaro.launch.assembly import Assembly, assemble
from saguaro.options import is_whole
from saguaro.request import SamplingParams
from saguaro.results import RequestOutput

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

Conversation = Sequence[JsonMapping]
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


class LLM(AbstractContextManager["LLM"]):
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
        if not isinstance(prompts, list | tuple) or (prompts and is_whole(prompts[0])):  # one text, or its token ids
            return self._run([cast(Prompt, prompts)], sampling_params)
        return self._run(prompts, sampling_params)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        tools: Sequence[Json] | None = None,
        chat_template_kwargs: JsonMapping | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of several. An output's `message` has its reasoning and tool calls."""
        conversations = messages if _is_list_of(messages, list | tuple) else [messages]
        chats = [Chat(conversation, chat_template_kwargs, tools) for conversation in conversations]
        return self._run(chats, sampling_params)

    def stream(
        self,
        prompt: str | Sequence[int] | Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        tools: Sequence[Json] | None = None,
        chat_template_kwargs: JsonMapping | None = None,
    ) -> TextStream:
        """Yields the text for one prompt or one conversation."""
        is_conversation = _is_list_of(prompt, Mapping)
        asked = Chat(prompt, chat_template_kwargs, tools) if is_conversation else cast(Prompt, prompt)
        [request] = self._requests([asked], sampling_params)
        if len(request.sequences) > 1:
            raise OptionError("a stream has one sample; use generate or chat for n above 1")
        return TextStream(request, self._parts.driver.pieces(request))

    def get_tokenizer(self) -> "PreTrainedTokenizerFast":
        """The target's tokenizer, as a transformers object."""
        return self._parts.input_processor.tokenizer.wrapped

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call without parameters uses: the checkpoint's generation config."""
        return self._parts.input_processor.defaults

    def close(self) -> None:
        """Ends every child process and lets go of the weights."""
        assembly = self._assembly
        self._assembly = None
        if assembly is not None:
            assembly.close()

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _parts(self) -> Assembly:
        if self._assembly is None:
            raise SaguaroError("this LLM is closed")
        return self._assembly

    def _requests(self, prompts: Sequence[Prompt], params: Params) -> list[Request]:
        if params is None:
            params = self.get_default_sampling_params()
        given = list(params) if isinstance(params, list | tuple) else [params] * len(prompts)
        per_prompt = [one for one in given if isinstance(one, SamplingParams)]
        if not len(per_prompt) == len(given) == len(prompts):
            raise OptionError(f"give one SamplingParams, or a list with one for each of the {len(prompts)} prompts")
        return self._parts.input_processor.requests(prompts, per_prompt)

    def _run(self, prompts: Sequence[Prompt], params: Params) -> list[RequestOutput]:
        requests = self._requests(prompts, params)
        results = {request: request.result() for request in self._parts.driver.finished(requests)}
        return [results[request] for request in requests]


def _is_list_of(value: object, kind: type | UnionType) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], kind)
