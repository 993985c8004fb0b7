"""What OpenAI's completions and chat completions share: some fields, and replies made of choices."""

import itertools
import secrets
import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from pydantic import Field

from saguaro.codec import limits
from saguaro.codec.bodies import Body, Object
from saguaro.codec.logprobs import LogprobWriter
from saguaro.codec.refusal import Refusal
from saguaro.codec.replies import Reply, compact
from saguaro.codec.sampling import Sampling, ServedModel
from saguaro.engine.input_processor import Request
from saguaro.engine.sequence import Sequence
from saguaro.engine.stepper import Update
from saguaro.results import Stats, ratio

_DONE = "data: [DONE]\n\n"

# By whether the round's proposal was in the speculation cache. In `sd` there is none.
_ORIGINS = {True: "hit", False: "miss", None: "drafted"}


class StreamOptions(Body):
    include_usage: bool | None = None


class Generation(Sampling):
    model: str | None = None
    n: int | None = Field(None, le=limits.SAMPLES)
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    timeline: bool | None = Field(None, description="Each streamed chunk then tells of its round.")
    return_token_ids: bool | None = None
    add_special_tokens: bool | None = None
    prompt_logprobs: int | None = Field(None, ge=0, le=20)
    return_tokens_as_token_ids: bool | None = Field(None, description="Logprobs then name tokens like token_id:7.")


class ChoicesReply(Reply):
    ID: ClassVar[str]
    WHOLE: ClassVar[str]
    CHUNK: ClassVar[str]

    def __init__(self, requests: list[Request], body: Generation, model: ServedModel) -> None:
        super().__init__(requests, body.stream)
        self._tokenizer = model.input_processor.tokenizer
        self._logprobs = LogprobWriter(self._tokenizer, names_by_id=bool(body.return_tokens_as_token_ids))
        self._returns_ids = body.return_token_ids
        self._scores_prompt = body.prompt_logprobs is not None
        self._has_timeline = body.timeline
        self._usage_apart = bool(body.stream_options and body.stream_options.include_usage)
        self._head = {
            "id": f"{self.ID}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model.name,
        }
        self._has_begun = False
        self._unfinished = len(self.sequences)

    @abstractmethod
    def _choice(self, update: Update) -> Object:
        """Of a whole reply."""

    def _deltas(self, update: Update) -> list[Object]:
        """The choices of a stream's chunks."""
        return [self._choice(update)]

    def _about_prompt(self) -> Object:
        """What a whole reply, or a stream's first chunk, has beside its choices."""
        return {}

    def whole(self, updates: list[Update]) -> Object:
        choices = [self._choice(update) for update in sorted(updates, key=lambda update: update.index)]
        figures = {"usage": self._usage(), "metrics": self._metrics()}
        return {**self._head, "object": self.WHOLE, "choices": choices, **figures, **self._about_prompt()}

    def frames(self, update: Update) -> Iterator[str]:
        self._unfinished -= update.finished
        extras: Object = {} if self._unfinished else {"metrics": self._metrics()}
        if not self._has_begun:
            self._has_begun = True
            extras |= self._about_prompt()
        if self._has_timeline:
            extras["timeline"] = _timeline(self.sequences[update.index], update)
        for choice in self._deltas(update):
            yield self._chunk([choice], **extras)
            extras = {}

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    def closing(self) -> Iterator[str]:
        if self._usage_apart:
            yield self._chunk([], usage=self._usage())
        yield _DONE

    def failure(self, refusal: Refusal) -> Iterable[str]:
        return f"data: {compact(refusal.for_openai())}\n\n", _DONE

    def _chunk(self, choices: list[Object], **extras: Any) -> str:
        usage = {"usage": None} if self._usage_apart else {}
        return f"data: {compact({**self._head, 'object': self.CHUNK, 'choices': choices, **usage, **extras})}\n\n"

    def _ending(self, update: Update) -> Object:
        sequence = self.sequences[update.index]
        return {
            "index": update.index,
            "finish_reason": sequence.finish_reason if update.finished else None,
            "stop_reason": sequence.stop_reason if update.finished else None,
        }

    def _token_ids(self, index: int, places: range) -> Object:
        sequence = self.sequences[index]
        start = len(sequence.prompt)
        return {"token_ids": sequence.tokens[start + places.start : start + places.stop]} if self._returns_ids else {}

    def _prompt_scores(self, index: int) -> Object:
        """As vLLM has them: for each token but the first, its own entry and those of the likeliest, by id."""
        if not self._scores_prompt:
            return {}
        places = self.sequences[index].prompt_logprobs
        return {"prompt_logprobs": [top and {str(token): vars(one) for token, one in top.items()} for top in places]}

    def _usage(self) -> Object:
        usage = self.usage()
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.output,
            "total_tokens": usage.prompt + usage.output,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
        }

    def _metrics(self) -> Object:
        stats = sum((request.stats for request in self.requests), Stats())
        return {
            "seed": self.requests[0].seed,
            "speculative_decoding": {
                "mean_acceptance_length": stats.tokens_per_round,
                "draft_acceptance_rate": ratio(stats.accepted_tokens, stats.drafted_tokens),
                "num_spec_steps": stats.rounds,
                "num_draft_tokens": stats.drafted_tokens,
                "num_accepted_draft_tokens": stats.accepted_tokens,
                "cache_hits": stats.cache_hits,
                "cache_misses": stats.cache_misses,
                "draft_wait_s": stats.draft_wait_s,
                "tokens_per_second": stats.tokens_per_second,
            },
        }


def token_starts(sequence: Sequence, update: Update) -> list[int]:
    """Where each of an update's tokens starts in the text. An end token has no text."""
    starts = sequence.transcript.starts[update.tokens.start : update.tokens.stop]
    return starts + [update.text_start + len(update.text)] * (len(update.tokens) - len(starts))


def _timeline(sequence: Sequence, update: Update) -> Object:
    """What the page draws of a round: where each token came from, and what verifier and speculator did when."""
    round = update.round
    assert round is not None
    own = next((one for one in round.sequences if one.sequence == sequence.number), None)
    later_starts = [max(0, start - update.text_start) for start in token_starts(sequence, update)[1:]]
    spans = itertools.pairwise([0, *later_starts, len(update.text)])
    origins = [_ORIGINS[own.hit]] * own.accepted if own else []
    return {
        "tokens": [
            {"text": update.text[start:end], "origin": origin}
            for (start, end), origin in zip(spans, [*origins, "bonus"], strict=False)
        ],
        "hit": own and own.hit,
        "verifier": [
            ["wait", round.asked_s, round.proposed_s],
            ["verify" if own else "prefill", round.proposed_s, round.verified_s],
        ],
        "speculator": [[step.kind, step.start_s, step.end_s] for step in round.draft_steps],
    }
