"""Checks a request against the model, and turns it into sequences. A refusal touches nothing else."""

import itertools
import secrets
from collections.abc import Iterable, Iterator, Mapping
from collections.abc import Sequence as Many
from dataclasses import dataclass, field, replace
from typing import Any

from saguaro.engine.sequence import Sequence
from saguaro.errors import OptionError, PromptError, PromptTooLong
from saguaro.kv.pages import PagePool
from saguaro.ops.noise import derive
from saguaro.options import is_whole
from saguaro.request import SamplingParams
from saguaro.results import RequestOutput, Stats
from saguaro.sampling.grammar import Grammars, as_lark
from saguaro.sampling.state import Rules, Sampler
from saguaro.text.tokenizer import Tokenizer
from saguaro.theory.trees import Shape


@dataclass(frozen=True)
class Chat:
    messages: Any
    variables: Mapping[str, Any] | None = None  # for the template


Prompt = str | Iterable[int] | Chat


@dataclass(frozen=True, eq=False)
class Request:
    text: str | None
    seed: int
    sequences: list[Sequence]  # one for each sample

    @property
    def is_finished(self) -> bool:
        return all(sequence.finish_reason for sequence in self.sequences)

    def result(self) -> RequestOutput:
        each = [sequence.stats for sequence in self.sequences]
        ttft_s = min(stats.ttft_s for stats in each)
        decode_s = max(stats.ttft_s + stats.decode_s for stats in each) - ttft_s
        waited_s = max(stats.draft_wait_s for stats in each)
        return RequestOutput(
            prompt=self.text,
            prompt_token_ids=self.sequences[0].prompt,
            outputs=[sequence.result(index) for index, sequence in enumerate(self.sequences)],
            seed=self.seed,
            # Samples run side by side: their counts add up, and their times do not.
            stats=replace(sum(each, Stats()), ttft_s=ttft_s, decode_s=decode_s, draft_wait_s=waited_s),
            num_cached_tokens=self.sequences[0].cached,
            prompt_logprobs=self.sequences[0].prompt_logprobs or None,
        )


@dataclass(frozen=True)
class Intake:
    tokenizer: Tokenizer
    pool: PagePool
    vocab: int
    eos_ids: frozenset[int]
    max_length: int  # never more than the pool holds, so whatever is let in can finish
    shape: Shape  # of depth 0 where nothing drafts
    defaults: SamplingParams = field(default_factory=SamplingParams)
    grammars: Grammars | None = None
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def requests(self, prompts: Many[Prompt], params: Many[SamplingParams]) -> list[Request]:
        """Checks every prompt before any of them runs."""
        requests = []
        for number, (prompt, own) in enumerate(zip(prompts, params, strict=True), 1):
            try:
                requests.append(self.request(prompt, own))
            except (PromptError, OptionError) as error:
                raise error if len(prompts) == 1 else type(error)(f"prompt {number}: {error}") from None
        return requests

    def request(self, prompt: Prompt, params: SamplingParams) -> Request:
        templated = isinstance(prompt, Chat)
        if isinstance(prompt, Chat):
            prompt = self.tokenizer.render_chat(prompt.messages, prompt.variables)
        tokens = self._tokens(prompt, templated)
        self._check_ids("logit_bias", params.logit_bias or ())
        self._check_ids("stop_token_ids", params.stop_token_ids or ())
        seed = secrets.randbits(63) if params.seed is None else params.seed
        max_length = min(self.max_length, len(tokens) + (params.max_tokens or self.max_length))
        if len(tokens) + params.min_tokens > max_length:
            raise OptionError(
                f"min_tokens is {params.min_tokens}, but the context has room for {max_length - len(tokens)}"
            )
        sequences = [
            Sequence(
                next(self._numbers),
                tokens,
                params,
                Sampler(self._rules(params, derive(derive(seed, 0), sample), len(tokens)), tokens, self.grammars),
                max_length,
                self._shape(params.lookahead),
                self.pool.table(),
                self.tokenizer,
            )
            for sample in range(params.n)
        ]
        return Request(prompt if isinstance(prompt, str) else None, seed, sequences)

    def as_user_turn(
        self, prompt: str | list[dict[str, Any]], raw: bool = False, variables: Mapping[str, Any] | None = None
    ) -> Prompt:
        """What a person means by a typed prompt: a message, if the model is one that chats."""
        if not isinstance(prompt, str):
            return Chat(prompt, variables)
        if not prompt.strip():
            raise PromptError("the prompt is empty")
        return (
            prompt
            if raw or not self.tokenizer.has_chat_template
            else Chat([{"role": "user", "content": prompt}], variables)
        )

    def _shape(self, lookahead: int | None) -> Shape:
        """A request's own lookahead is the depth of the engine's tree, if that has a set size, or else a chain."""
        if lookahead is None or not self.shape.depth:
            return self.shape
        if lookahead and self.shape.fixed_size and not self.shape.is_chain:
            return Shape.tree(self.shape.nodes, lookahead)
        return Shape.chain(lookahead)

    def _tokens(self, prompt: str | Iterable[int], templated: bool) -> list[int]:
        if isinstance(prompt, str):
            if len(prompt) > self.max_length and len(prompt) > self.max_length * self.tokenizer.longest_token:
                raise PromptTooLong(
                    f"the prompt is too long: {len(prompt)} characters cannot fit {self.max_length} tokens"
                )
            tokens = self.tokenizer.encode(prompt, special_tokens=not templated) if prompt else []
        elif isinstance(prompt, Iterable) and not isinstance(prompt, bytes):
            tokens = list(prompt)
        else:
            raise PromptError(f"a prompt is text or a list of token ids, not {type(prompt).__name__}")
        if not tokens:
            raise PromptError("the prompt is empty")
        if len(tokens) >= self.max_length:
            raise PromptTooLong(
                f"the prompt is too long: it has {len(tokens)} tokens, and the context holds {self.max_length} "
                "with the output (see max_model_len and kv_cache_tokens)"
            )
        for token in tokens:
            if not (is_whole(token) and 0 <= token < self.vocab):
                raise PromptError(f"the prompt holds {token!r:.40}, but token ids run from 0 to {self.vocab - 1}")
        return [int(token) for token in tokens]

    def _check_ids(self, name: str, ids: Iterable[int]) -> None:
        for token in ids:
            if token >= self.vocab:
                raise OptionError(f"{name} names token {token}, but token ids run from 0 to {self.vocab - 1}")

    def _rules(self, params: SamplingParams, key: int, prompt_length: int) -> Rules:
        grammar = params.structured_outputs and as_lark(params.structured_outputs)
        # Once a grammar is complete, nothing else could follow.
        end_ids = {*(params.stop_token_ids or ()), *(() if params.ignore_eos and not grammar else self.eos_ids)}
        return Rules(
            key=key,
            # Below this, float32 cannot tell a temperature from none.
            temperature=params.temperature if params.temperature >= 1e-6 else 0.0,
            top_k=params.top_k,
            top_p=params.top_p,
            min_p=params.min_p,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            repetition_penalty=params.repetition_penalty,
            logit_bias=dict(params.logit_bias or {}),
            end_ids=tuple(sorted(end_ids)),
            first_end=prompt_length + params.min_tokens,
            grammar=grammar or None,
        )
