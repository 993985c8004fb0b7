"""Checks a request against the model, and turns it into sequences. A refusal touches nothing else."""

import itertools
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping
from collections.abc import Sequence as Many
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from saguaro.cancellation import checkpoint
from saguaro.chat.blocks import as_message
from saguaro.chat.ending import endings
from saguaro.chat.grammar import reply_grammar
from saguaro.chat.parser import parse
from saguaro.chat.reading import Reading
from saguaro.chat.template import Chat, ChatTemplate, Rendered
from saguaro.checkpoints.adapter import OWN, Adapter
from saguaro.engine.sequence import Client, Sequence
from saguaro.errors import OptionError, PromptError, PromptTooLong
from saguaro.grammars.compiler import Grammars
from saguaro.grammars.schemas import as_lark
from saguaro.kv.pages import NO_SALT, SALT_BYTES, PagePool, salted
from saguaro.ops.noise import derive
from saguaro.options import is_whole, suggestion
from saguaro.request import SamplingParams
from saguaro.results import CompletionOutput, RequestOutput, Stats
from saguaro.sampling.state import ResolvedSamplingParams, Sampler
from saguaro.speculation.config import TreeConfig
from saguaro.text import infill
from saguaro.text.stops import StopStrings
from saguaro.text.tokenizer import Tokenizer
from saguaro.text.transcript import Decode, Transcript
from saguaro.vision.prompt import PromptImages
from saguaro.vision.reader import ImageReader, Located

Prompt = str | Iterable[int] | Chat | infill.Infill

_BANNED = -100.0  # the lowest logit bias


@dataclass(frozen=True)
class _Task:
    """What a prompt comes to, whichever way it was given."""

    text: str | None
    tokens: list[int]
    grammar: str | None
    reading: Reading | None = None  # of a chat's reply
    end_ids: frozenset[int] = frozenset()  # beside the model's own
    banned_ids: frozenset[int] = frozenset()
    images: Many[Located] = ()


@dataclass(frozen=True, eq=False)
class Request:
    text: str | None
    seed: int
    sequences: list[Sequence]  # one for each sample
    reading: Reading | None = None  # of a chat's replies

    @property
    def is_finished(self) -> bool:
        return all(sequence.finish_reason for sequence in self.sequences)

    @property
    def stats(self) -> Stats:
        """Samples run side by side: their counts add up, and their times do not."""
        each = [sequence.stats for sequence in self.sequences]
        ttft_s = min(stats.ttft_s for stats in each)
        decode_s = max(stats.ttft_s + stats.decode_s for stats in each) - ttft_s
        waited_s = max(stats.draft_wait_s for stats in each)
        return replace(sum(each, Stats()), ttft_s=ttft_s, decode_s=decode_s, draft_wait_s=waited_s)

    def result(self) -> RequestOutput:
        return RequestOutput(
            prompt=self.text,
            prompt_token_ids=self.sequences[0].prompt,
            outputs=[self._output(index) for index in range(len(self.sequences))],
            seed=self.seed,
            stats=self.stats,
            num_cached_tokens=self.sequences[0].cached,
            prompt_logprobs=self.sequences[0].prompt_logprobs or None,
        )

    def _output(self, index: int) -> CompletionOutput:
        output = self.sequences[index].result(index)
        if self.reading is None:
            return output
        return replace(output, message=as_message(parse(self.reading, output.text)))


@dataclass(frozen=True)
class InputProcessor:
    tokenizer: Tokenizer
    pool: PagePool
    vocab: int
    eos_ids: frozenset[int]
    max_length: int  # never more than the pool holds, so whatever is let in can finish
    tree_config: TreeConfig  # of depth 0 where nothing drafts
    defaults: SamplingParams = field(default_factory=SamplingParams)
    recommended: Mapping[str, Any] = field(default_factory=dict)  # those of the defaults that the checkpoint sets
    system: str | None = None  # for a chat that brings no system message
    grammars: Grammars | None = None
    allow_control_tokens: bool = False
    suppressed_ids: frozenset[int] = frozenset()  # the checkpoint says that these are never generated
    suppressed_first_ids: frozenset[int] = frozenset()  # and these never as the first token
    image_reader: ImageReader | None = None
    adapters: Mapping[str, Adapter] = field(default_factory=dict)
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def requests(self, prompts: Many[Prompt], params: Many[SamplingParams]) -> list[Request]:
        """Checks every prompt before any of them runs."""
        return list(self.each_request(prompts, params))

    def each_request(self, prompts: Many[Prompt], params: Many[SamplingParams]) -> Iterator[Request]:
        for number, (prompt, own) in enumerate(zip(prompts, params, strict=True), 1):
            checkpoint()
            try:
                yield self.request(prompt, own)
            except (PromptError, OptionError) as error:
                if len(prompts) > 1:
                    error.args = (f"prompt {number}: {error}",)
                raise

    def request(self, prompt: Prompt, params: SamplingParams) -> Request:
        arrived_at = time.perf_counter()  # so that reading its images counts toward the first token
        adapter = self._adapter(params.lora_name)
        task = self._chat_task(prompt, params) if isinstance(prompt, Chat) else self._plain_task(prompt, params)
        self._check_ids("logit_bias", params.logit_bias or ())
        self._check_ids("stop_token_ids", params.stop_token_ids or ())
        tokens = task.tokens
        max_length = min(self.max_length, len(tokens) + (params.max_tokens or self.max_length))
        if len(tokens) + params.min_tokens > max_length:
            raise OptionError(
                f"min_tokens is {params.min_tokens}, but the context has room for {max_length - len(tokens)}"
            )
        seed = secrets.randbits(63) if params.seed is None else params.seed
        decode = self._decoder(task, params)
        sampler, client = Sampler(self._sampling_params(task, params), tokens), Client()
        salt = _salt(params) if adapter is None else salted(self.adapters[adapter].digest, _salt(params))
        images = self._images(task, adapter)
        guides = self.grammars.guides(task.grammar, params.n) if self.grammars and task.grammar is not None else None
        sequences = [
            Sequence(
                next(self._numbers),
                tokens,
                params,
                sampler.with_key(derive(derive(seed, 0), sample)),
                max_length,
                self._tree_config(params.lookahead),
                self.pool.table(salt),
                self.tokenizer,
                _transcript(task, params, decode),
                client,
                guides[sample] if guides else None,
                images,
                adapter,
                arrived_at,
            )
            for sample in range(params.n)
        ]
        return Request(task.text, seed, sequences, task.reading)

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.allow_control_tokens)

    def render(self, chat: Chat, max_tokens: int) -> Rendered:
        return self.template.render(chat.with_system(self.system), max_tokens, self.image_reader)

    def as_user_turn(
        self, prompt: str | list[dict[str, Any]], raw: bool = False, variables: Mapping[str, Any] | None = None
    ) -> Prompt:
        """What a person means by a typed prompt: a message, if the model is one that chats."""
        if not isinstance(prompt, str):
            return Chat(prompt, variables)
        if not prompt.strip():
            raise PromptError("the prompt is empty")
        if raw or not self.tokenizer.has_chat_template:
            return prompt
        return Chat([{"role": "user", "content": prompt}], variables)

    def _adapter(self, name: str | None) -> str | None:
        if name is None:
            return OWN if OWN in self.adapters else None
        if name not in self.adapters:
            raise OptionError(f"lora_name {name!r:.80} is none of the lora_modules{suggestion(name, self.adapters)}")
        return name

    def _images(self, task: _Task, adapter: str | None) -> PromptImages | None:
        """It runs the vision tower, and so comes after every check."""
        if not task.images or self.image_reader is None:
            return None
        if adapter is not None and self.adapters[adapter].changes_tower:
            name = self.adapters[adapter].name
            raise PromptError(f"the adapter {name} also changes the vision tower, which is not supported; merge it")
        return self.image_reader.prompt_images(task.tokens, task.images)

    def _tree_config(self, lookahead: int | None) -> TreeConfig:
        """A request's own lookahead is the depth of the engine's tree, if that has a set size, or else a chain."""
        if lookahead is None or not self.tree_config.depth:
            return self.tree_config
        if lookahead and self.tree_config.fixed_size and not self.tree_config.is_chain:
            return TreeConfig.tree(self.tree_config.nodes, lookahead)
        return TreeConfig.chain(lookahead)

    def _plain_task(self, prompt: str | Iterable[int] | infill.Infill, params: SamplingParams) -> _Task:
        grammar = as_lark(params.structured_outputs) if params.structured_outputs else None
        if isinstance(prompt, infill.Infill):
            tokens = self._checked(prompt.tokens(self.tokenizer, self.max_length))
            return _Task(None, tokens, grammar, end_ids=self._in_vocabulary(infill.end_ids(self.tokenizer)))
        return _Task(prompt if isinstance(prompt, str) else None, self._tokens(prompt), grammar)

    def _chat_task(self, chat: Chat, params: SamplingParams) -> _Task:
        rendered = self.render(chat, self.max_length)
        tokens = self._checked(rendered.tokens)
        answer = params.structured_outputs
        grammar = reply_grammar(rendered, answer, chat.must_call, self.tokenizer.added_tokens)
        reading = replace(rendered.reading, bare_calls=chat.must_call or not answer)
        end_ids = self._in_vocabulary(rendered.end_ids)
        banned_ids = self._in_vocabulary(rendered.banned_ids)
        return _Task(rendered.text, tokens, grammar, reading, end_ids, banned_ids, rendered.images)

    def _in_vocabulary(self, ids: Iterable[int]) -> frozenset[int]:
        """A tokenizer may have more tokens than the model has rows."""
        return frozenset(token for token in ids if token < self.vocab)

    def _tokens(self, prompt: str | Iterable[int]) -> list[int]:
        if isinstance(prompt, str):
            return self._checked(self.tokenizer.encode(prompt, max_tokens=self.max_length) if prompt else [])
        if isinstance(prompt, Iterable) and not isinstance(prompt, bytes):
            return self._checked(list(prompt))
        raise PromptError(f"a prompt is text or a list of token ids, not {type(prompt).__name__}")

    def _checked(self, tokens: list[Any]) -> list[int]:
        if not tokens:
            raise PromptError("the prompt is empty")
        if len(tokens) >= self.max_length:
            raise PromptTooLong(
                f"the prompt is too long: it has {len(tokens)} tokens, and the context holds {self.max_length} "
                "with the output (see max_model_len and kv_cache_tokens)"
            ).measuring(len(tokens), self.max_length)
        for token in tokens:
            if not ((type(token) is int or is_whole(token)) and 0 <= token < self.vocab):
                raise PromptError(f"the prompt holds {token!r:.40}, but token ids run from 0 to {self.vocab - 1}")
        return list(map(int, tokens))

    def _check_ids(self, name: str, ids: Iterable[int]) -> None:
        for token in ids:
            if token >= self.vocab:
                raise OptionError(f"{name} names token {token}, but token ids run from 0 to {self.vocab - 1}")

    def _decoder(self, task: _Task, params: SamplingParams) -> Decode:
        """The parser and the stop strings have to see the special tokens that they look for."""
        shown = self.tokenizer.special_tokens_in(params.stop) if params.stop else set()
        if task.reading is not None:
            shown |= task.reading.tags
        return self.tokenizer.decoder(params.skip_special_tokens, shown)

    def _sampling_params(self, task: _Task, params: SamplingParams) -> ResolvedSamplingParams:
        end_ids = set(params.stop_token_ids or ())
        # Once a grammar is complete, nothing else could follow.
        if task.grammar or not params.ignore_eos:
            end_ids |= self.eos_ids | task.end_ids
        return ResolvedSamplingParams(
            # Below this, float32 cannot tell a temperature from none.
            temperature=params.temperature if params.temperature >= 1e-6 else 0.0,
            top_k=params.top_k,
            top_p=params.top_p,
            min_p=params.min_p,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            repetition_penalty=params.repetition_penalty,
            repeat_last_n=params.repeat_last_n,
            logit_bias=dict.fromkeys(task.banned_ids, _BANNED) | dict(params.logit_bias or {}),
            end_ids=tuple(sorted(end_ids)),
            first_end=len(task.tokens) + params.min_tokens,
            suppressed_ids=tuple(sorted(self.suppressed_ids)),
            suppressed_first_ids=tuple(sorted(self.suppressed_first_ids)),
            grammar=task.grammar,
        )


def _salt(params: SamplingParams) -> bytes:
    if not params.cache_prompt:
        return secrets.token_bytes(SALT_BYTES)  # which no other request has
    if params.cache_salt is None:
        return NO_SALT
    return salted(NO_SALT, params.cache_salt.encode(errors="surrogatepass"))


def _transcript(task: _Task, params: SamplingParams, decode: Decode) -> Transcript:
    stops, keep_stop = params.stop or (), params.include_stop_str_in_output
    if task.reading is None:
        return Transcript(decode, task.tokens, [StopStrings(stops, keep_stop)])
    context = task.tokens if task.reading.continues else []
    return Transcript(decode, context, endings(task.reading, stops, keep_stop))
