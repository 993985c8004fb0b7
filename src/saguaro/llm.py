"""The public API, shaped like vLLM's."""

import os
import random
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from types import UnionType
from typing import TYPE_CHECKING, Any, TypeVar, cast

from saguaro.arrays import Floats
from saguaro.chat.images import with_files_read
from saguaro.chat.template import Chat
from saguaro.checkpoints.encoders import DESCRIPTIONS, EncoderKind, IsEncoder
from saguaro.config import Settings
from saguaro.embeddings.batcher import Batcher
from saguaro.embeddings.encoder import Encoder
from saguaro.engine.input_processor import Prompt, Request
from saguaro.errors import OptionError, PromptError, SaguaroError
from saguaro.json_types import Json, JsonMapping
from saguaro.launch.assembly import Assembly, assemble
from saguaro.options import is_whole
from saguaro.request import SamplingParams
from saguaro.results import EmbeddingOutput, EmbeddingRequestOutput, RequestOutput, ScoringOutput, ScoringRequestOutput

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

Conversation = Sequence[JsonMapping]
Plain = str | Sequence[int] | JsonMapping  # a text or its token ids, perhaps under the key prompt or prompt_token_ids
Bar = bool | Callable[..., Any]  # whether to show progress, or what to show it with in place of tqdm
Params = SamplingParams | Sequence[SamplingParams] | None
_Result = TypeVar("_Result")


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
        self,
        model: str | os.PathLike[str],
        draft: str | os.PathLike[str] | None = None,
        *,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        """`seed` gives seeds, in turn, to the requests that have none."""
        settings = Settings(**{"model": model, "draft": draft, **options})
        self._seeds = None if seed is None else random.Random(SamplingParams(seed=seed).seed)
        self._model: Assembly | Batcher | None
        try:
            self._model = assemble(settings)
        except IsEncoder as found:
            self._model = Batcher(Encoder(found.files, settings))
        self.mode = self._model.layout.mode if isinstance(self._model, Assembly) else "ar"

    def generate(
        self, prompts: Plain | Sequence[Plain], sampling_params: Params = None, *, use_tqdm: Bar = False
    ) -> list[RequestOutput]:
        """Continues each prompt, given as text or as token ids. No chat template is applied."""
        return self._run(_each_prompt(prompts), sampling_params, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        tools: Sequence[Json] | None = None,
        chat_template_kwargs: JsonMapping | None = None,
        use_tqdm: Bar = False,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of several. An output's `message` has its reasoning and tool calls."""
        conversations = messages if _is_list_of(messages, list | tuple) else [messages]
        chats = [
            Chat(with_files_read(conversation, Path()), chat_template_kwargs, tools) for conversation in conversations
        ]
        return self._run(chats, sampling_params, use_tqdm)

    def stream(
        self,
        prompt: Plain | Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        tools: Sequence[Json] | None = None,
        chat_template_kwargs: JsonMapping | None = None,
    ) -> TextStream:
        """Yields the text for one prompt or one conversation."""
        is_conversation = _is_list_of(prompt, Mapping)
        asked = (
            Chat(with_files_read(prompt, Path()), chat_template_kwargs, tools) if is_conversation else _plain(prompt)
        )
        [request] = self._requests([asked], sampling_params)
        if len(request.sequences) > 1:
            raise OptionError("a stream has one sample; use generate or chat for n above 1")
        return TextStream(request, self._parts.driver.pieces(request))

    def embed(
        self, prompts: Plain | Sequence[Plain], *, truncate: bool = False, use_tqdm: Bar = False
    ) -> list[EmbeddingRequestOutput]:
        """A vector for each prompt, from an embedding model. With `truncate`, a long one is cut and not refused."""
        encoded = self._encode("embedding", _each_prompt(prompts), truncate, use_tqdm)
        return [EmbeddingRequestOutput(tokens, EmbeddingOutput(vector.tolist())) for tokens, vector in encoded]

    def score(
        self, query: str, documents: str | Sequence[str], *, truncate: bool = False, use_tqdm: Bar = False
    ) -> list[ScoringRequestOutput]:
        """How well each document answers the query, from a reranker."""
        pairs = [(query, document) for document in ([documents] if isinstance(documents, str) else documents)]
        encoded = self._encode("rerank", pairs, truncate, use_tqdm)
        return [ScoringRequestOutput(tokens, ScoringOutput(float(score))) for tokens, score in encoded]

    def reset_prefix_cache(self) -> bool:
        """Later prompts are read from their start. The files of a `prompt_cache` are removed."""
        self._parts.driver.between_rounds(self._parts.engine.scheduler.forget_prefixes)
        return True

    def get_tokenizer(self) -> "PreTrainedTokenizerFast":
        """The target's tokenizer, as a transformers object."""
        return self._parts.input_processor.tokenizer.wrapped

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call without parameters uses: the checkpoint's generation config."""
        return self._parts.input_processor.defaults

    def close(self) -> None:
        """Ends every child process and lets go of the weights."""
        model = self._model
        self._model = None
        if model is not None:
            model.close()

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _parts(self) -> Assembly:
        if self._model is None:
            raise SaguaroError("this LLM is closed")
        if isinstance(self._model, Batcher):
            files = self._model.encoder.files
            raise PromptError(f"{files.name} is {DESCRIPTIONS[files.kind]}, and cannot write text")
        return self._model

    def _encode(
        self, kind: EncoderKind, given: Sequence[Any], cuts: bool, use_tqdm: Bar
    ) -> list[tuple[list[int], Floats]]:
        if not isinstance(self._model, Batcher):
            raise PromptError(f"{self._parts.settings.model} writes text, and is not {DESCRIPTIONS[kind]}")
        self._model.encoder.check_kind(kind)
        inputs = [self._model.encoder.input(own, cuts) for own in given]
        results = self._model.submit(inputs).result()
        return list(_shown(zip((own.tokens for own in inputs), results, strict=True), len(inputs), use_tqdm))

    def _requests(self, prompts: Sequence[Prompt], params: Params) -> list[Request]:
        if params is None:
            params = self.get_default_sampling_params()
        given = list(params) if isinstance(params, list | tuple) else [params] * len(prompts)
        per_prompt = [one for one in given if isinstance(one, SamplingParams)]
        if not len(per_prompt) == len(given) == len(prompts):
            raise OptionError(f"give one SamplingParams, or a list with one for each of the {len(prompts)} prompts")
        return self._parts.input_processor.requests(prompts, list(map(self._seeded, per_prompt)))

    def _seeded(self, params: SamplingParams) -> SamplingParams:
        if self._seeds is None or params.seed is not None:
            return params
        return replace(params, seed=self._seeds.getrandbits(63))

    def _run(self, prompts: Sequence[Prompt], params: Params, use_tqdm: Bar) -> list[RequestOutput]:
        requests = self._requests(prompts, params)
        finished = _shown(self._parts.driver.finished(requests), len(requests), use_tqdm)
        results = {request: request.result() for request in finished}
        return [results[request] for request in requests]


def _each_prompt(prompts: Any) -> list[Prompt]:
    is_one = not isinstance(prompts, list | tuple) or (prompts and is_whole(prompts[0]))
    return [_plain(prompts)] if is_one else list(map(_plain, prompts))


def _plain(prompt: Any) -> Prompt:
    """vLLM wraps a prompt in a dict."""
    if not isinstance(prompt, Mapping):
        return cast(Prompt, prompt)
    if not prompt or prompt.keys() - {"prompt", "prompt_token_ids"}:
        raise PromptError(f"a prompt that is a dict has the key prompt or prompt_token_ids, not {list(prompt)!r:.80}")
    return cast(Prompt, prompt.get("prompt_token_ids", prompt.get("prompt")))


def _shown(results: Iterable[_Result], count: int, use_tqdm: Bar) -> Iterable[_Result]:
    if not use_tqdm:
        return results
    from tqdm.auto import tqdm

    bar = use_tqdm if callable(use_tqdm) else tqdm
    return cast(Iterable[_Result], bar(results, total=count, desc="Processed prompts"))


def _is_list_of(value: object, kind: type | UnionType) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], kind)
