"""What a caller gets back."""

from dataclasses import dataclass, field

from saguaro.json_types import JsonObject


@dataclass(frozen=True)
class Logprob:
    """The target's raw log-probability, before bias, penalties, temperature and filters."""

    logprob: float
    rank: int
    decoded_token: str


@dataclass
class Stats:
    """A request's counters. A round is a target pass after the one that gave the first token."""

    rounds: int = 0
    decoded_tokens: int = 0  # those that the rounds gave
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    cache_hits: int = 0  # the outcome was among those planned, finished or not
    cache_misses: int = 0
    ttft_s: float = 0.0
    decode_s: float = 0.0
    draft_wait_s: float = 0.0  # the time the verifier waited for proposals

    @property
    def tokens_per_second(self) -> float:
        return ratio(self.decoded_tokens, self.decode_s)

    @property
    def tokens_per_round(self) -> float:
        return ratio(self.decoded_tokens, self.rounds)

    @property
    def hit_rate(self) -> float:
        return ratio(self.cache_hits, self.cache_hits + self.cache_misses)

    def __add__(self, other: "Stats") -> "Stats":
        """The totals of two runs, one after the other."""
        return Stats(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    def as_dict(self) -> dict[str, float]:
        rates = ("tokens_per_second", "tokens_per_round", "hit_rate")
        return vars(self) | {name: getattr(self, name) for name in rates}


def ratio(amount: float, per: float) -> float:
    return amount / per if per else 0.0


@dataclass(frozen=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None  # stop, length, abort or error
    stop_reason: str | int | None  # the stop string or id that matched; None for end-of-sequence
    logprobs: list[dict[int, Logprob]] | None
    cumulative_logprob: float | None
    # Only a chat has this: its text, parted into content, reasoning and tool_calls. The calls' ids are random.
    message: JsonObject | None = field(default=None, compare=False)


@dataclass(frozen=True)
class EmbeddingOutput:
    embedding: list[float]


@dataclass(frozen=True)
class EmbeddingRequestOutput:
    prompt_token_ids: list[int]
    outputs: EmbeddingOutput


@dataclass(frozen=True)
class ScoringOutput:
    score: float


@dataclass(frozen=True)
class ScoringRequestOutput:
    prompt_token_ids: list[int]
    outputs: ScoringOutput


@dataclass(frozen=True)
class RequestOutput:
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    seed: int
    stats: Stats
    num_cached_tokens: int  # prompt tokens that the prefix cache supplied
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None  # the first token has none
