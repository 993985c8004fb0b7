"""One sample of one request. It holds verified tokens only, and gains them in `commit` alone."""

import time
from collections.abc import Sequence as Many
from functools import cached_property

from saguaro.grammars.guide import Guide
from saguaro.grammars.thread import GrammarThread
from saguaro.kv.pages import PageTable
from saguaro.request import SamplingParams
from saguaro.results import CompletionOutput, Logprob, Stats
from saguaro.sampling.logprobs import Scored
from saguaro.sampling.state import Sampler
from saguaro.speculation.config import TreeConfig
from saguaro.text.tokenizer import Tokenizer
from saguaro.text.transcript import Transcript
from saguaro.vision.prompt import PromptImages

_NO_TOKEN = "no token could be drawn: the logits are NaN, or every token is banned"
_ALL_BANNED = "no token could be drawn: all that the grammar allows here is banned, as by min_tokens past its end"


class Client:
    """Whoever asked for some sequences. The engine is shared between clients, however many sequences each has."""

    @cached_property
    def grammar_thread(self) -> GrammarThread:
        """The thread in which its sequences' grammars are followed."""
        return GrammarThread()


class Sequence:
    def __init__(
        self,
        number: int,
        prompt: list[int],
        params: SamplingParams,
        sampler: Sampler,
        max_length: int,
        tree_config: TreeConfig,
        table: PageTable,
        tokenizer: Tokenizer,
        transcript: Transcript,
        client: Client,
        guide: Guide | None = None,
        images: PromptImages | None = None,
        adapter: str | None = None,
        arrived_at: float | None = None,
    ) -> None:
        self.number = number  # unique in its engine
        self.client = client  # it may be replaced until the sequence is added to an engine
        self.prompt = prompt
        self.params = params
        self.max_length = max_length
        self.tree_config = tree_config  # of its proposals
        self.tokens = prompt  # the samples share that list until they have a running slot
        self.sampler = sampler
        self.guide = guide
        self.images = images
        self.adapter = adapter
        self._tokenizer = tokenizer
        self.transcript = transcript
        self.logprobs: list[dict[int, Logprob]] = []
        self.prompt_logprobs: list[dict[int, Logprob] | None] = [] if params.prompt_logprobs is None else [None]
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None

        self.table = table
        self.cached = 0  # the prompt's tokens that came from the prefix cache, at its first admission
        self.reported = 0  # leading tokens that the speculator knows
        self.overtakers = 0  # the sequences that have gone ahead while it waited for pages
        self.stats = Stats()
        self.queued_s = 0.0  # until its first admission
        self._arrived_at = arrived_at or time.perf_counter()

    @property
    def output(self) -> list[int]:
        return self.tokens[len(self.prompt) :]

    @property
    def cache_keys(self) -> list[int]:
        """What the prefix cache knows each position by: its token, or in an image a number made of the content."""
        return self.images.cache_keys + self.output if self.images else self.tokens

    @property
    def is_decoding(self) -> bool:
        """Whether its next pass verifies a proposal, rather than reading its prompt.

        That is so once it has gained a token since it was admitted. Its newest tokens are then always unreported.
        """
        return self.reported < len(self.tokens)

    @property
    def is_scoring(self) -> bool:
        """Its prompt's tokens still want their logprobs."""
        return 0 < len(self.prompt_logprobs) < len(self.prompt)

    def depth_left(self, gained: int = 0) -> int:
        """The deepest proposal that would still fit, with its bonus token, after `gained` more tokens."""
        return min(self.tree_config.depth, self.max_length - len(self.tokens) - gained - 1)

    def admit(self, shared: int) -> None:
        """Starts it, or starts it again, with that many tokens from the prefix cache."""
        self.tokens = list(self.tokens)
        self.reported = len(self.tokens)
        self.overtakers = 0
        if self.guide is not None:
            self.guide.start(self.client.grammar_thread)
        if self.is_scoring:
            del self.prompt_logprobs[1:]
        if not self.queued_s:
            self.cached = shared
            self.queued_s = time.perf_counter() - self._arrived_at

    def score_prompt(self, scored: Many[Scored]) -> None:
        self.prompt_logprobs += map(self._described, scored)

    def commit(self, tokens: Many[int], scored: Many[Scored] = ()) -> int:
        """Appends tokens up to the first that ends the sequence, and returns how many it kept."""
        before = len(self.tokens)
        for index, token in enumerate(tokens):
            if self.finish_reason:
                break
            if token < 0:
                self.finish("error", self._why_no_token())
                break
            self.tokens.append(token)
            self.sampler.advance(token)
            if scored:
                self.logprobs.append(self._described(scored[index]))
            self._check_end(token)
        elapsed_s = time.perf_counter() - self._arrived_at
        if before == len(self.prompt):
            self.stats.ttft_s = elapsed_s
        else:
            self.stats.decode_s = elapsed_s - self.stats.ttft_s
        return len(self.tokens) - before

    def finish(self, reason: str, cause: str | int | None = None) -> None:
        # The end of a chat's answer may have been held back, in case it began a call. A stop string there counts too.
        cut = self.transcript.close(may_stop=reason in ("stop", "length") and self._may_stop)
        if cut is not None:
            reason, cause = "stop", cut.stop
        self.finish_reason, self.stop_reason = reason, cause
        self.sampler.close()
        if self.guide is not None:
            self.guide.close()

    def result(self, index: int) -> CompletionOutput:
        wanted = self.params.logprobs is not None
        own = (entry[token].logprob for entry, token in zip(self.logprobs, self.output, strict=False))
        return CompletionOutput(
            index=index,
            text=self.transcript.text,
            token_ids=self.output,
            finish_reason=self.finish_reason,
            stop_reason=self.stop_reason,
            logprobs=self.logprobs if wanted else None,
            cumulative_logprob=sum(own) if wanted else None,
        )

    @property
    def _may_stop(self) -> bool:
        return len(self.tokens) > self.sampler.sampling_params.first_end

    def _why_no_token(self) -> str:
        if self.guide is None:
            return _NO_TOKEN
        mask = self.guide.mask
        if mask.failure is not None:
            return f"the schema or grammar could not be followed: {mask.failure}"
        return _NO_TOKEN if self._may_end_next else _ALL_BANNED

    @property
    def _may_end_next(self) -> bool:
        return len(self.tokens) >= self.sampler.sampling_params.first_end

    def _check_end(self, token: int) -> None:
        if token in self.sampler.end_ids:
            if self.params.include_stop_str_in_output:
                self.transcript.push(token, may_stop=False)
            self.finish("stop", token if token in (self.params.stop_token_ids or ()) else None)
        elif cut := self.transcript.push(token, self._may_stop):
            self.finish("stop", cut.stop)
        elif len(self.tokens) >= self.max_length:
            self.finish("length")

    def _described(self, scored: Scored) -> dict[int, Logprob]:
        return {token: Logprob(*entry, self._tokenizer.decode([token])) for token, entry in scored.items()}
