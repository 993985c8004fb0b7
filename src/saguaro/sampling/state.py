"""All that a sequence's next token depends on, apart from the logits."""

import copy
import enum
import math
from array import array
from collections.abc import Iterable, Sequence
from functools import cached_property

import msgspec

from saguaro.grammars.prefix import Prefix
from saguaro.ops.noise import derive
from saguaro.sampling.bias import Ban, Bias


class Stream(enum.IntEnum):
    """Independent sources of randomness at one position."""

    TARGET = 0
    DRAFT = 1
    ACCEPTANCE = 2


class ResolvedSamplingParams(msgspec.Struct, frozen=True):
    """What holds for a whole sequence. The speculator gets a copy, so that it drafts by the same rules."""

    key: int = 0  # from the seed and the sample's index
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    end_ids: tuple[int, ...] = ()
    first_end: int = 0  # end_ids are banned before this position
    suppressed_ids: tuple[int, ...] = ()  # these are never generated
    suppressed_first_ids: tuple[int, ...] = ()  # and these never as the first token
    grammar: str | None = None  # in Lark's syntax
    repeat_last_n: int = -1  # the window of the penalties, or -1 for none

    @property
    def penalizes(self) -> bool:
        has_penalty = self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1
        return bool(has_penalty and self.repeat_last_n)

    @property
    def filters(self) -> bool:
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)

    def key_at(self, position: int, stream: Stream) -> int:
        return derive(self.key, len(Stream) * position + stream)


class TokenCounts:
    """A sequence's distinct tokens, and how often it generated each. It grows in place."""

    def __init__(self, prompt: Iterable[int]) -> None:
        self._places = {token: place for place, token in enumerate(dict.fromkeys(prompt))}
        self.tokens = array("i", self._places)
        self.counts = array("f", [0]) * len(self.tokens)

    def add(self, token: int) -> None:
        place = self._places.setdefault(token, len(self.tokens))
        if place == len(self.tokens):
            self.tokens.append(token)
            self.counts.append(0)
        self.counts[place] += 1


class Sampler:
    """A sequence's state after its verified tokens. Proposals and branches add only their own few tokens to it."""

    def __init__(
        self, sampling_params: ResolvedSamplingParams, prompt: Sequence[int], parsed: Prefix | None = None
    ) -> None:
        """`parsed` holds a draft to the grammar. The target has a Guide instead, which the verifier follows."""
        self.sampling_params = sampling_params
        self.position = len(prompt)  # of the next token
        self.parsed = parsed
        self.bias = Bias(sampling_params.logit_bias | dict.fromkeys(sampling_params.suppressed_ids, -math.inf))
        self.end_ids = frozenset(sampling_params.end_ids)
        self.ban_on_ends = Ban(sampling_params.end_ids, until=sampling_params.first_end)
        self.ban_at_start = Ban(sampling_params.suppressed_first_ids, until=len(prompt) + 1)
        self._prompt = prompt
        self._output: list[int] = []

    @cached_property
    def history(self) -> TokenCounts | None:
        """Made when it is first needed, so a sample that waits for a running slot has none."""
        return TokenCounts(self._prompt) if self.sampling_params.penalizes else None

    def history_at(self, depth: int) -> TokenCounts | None:
        """The verified tokens that are penalised in a row that lies `depth` tokens after them."""
        if self.history is None or self.sampling_params.repeat_last_n < 0:
            return self.history
        start = min(self.position, max(0, self.position + depth - self.sampling_params.repeat_last_n))
        window = TokenCounts(self._prompt[start:])
        for token in self._output[max(0, start - len(self._prompt)) :]:
            window.add(token)
        return window

    def with_key(self, key: int) -> "Sampler":
        """Another sample's, from one that has not been used. They share all that never changes."""
        sibling = copy.copy(self)
        sibling._output = []
        sibling.sampling_params = msgspec.structs.replace(self.sampling_params, key=key)
        return sibling

    def close(self) -> None:
        """Lets go of what only further tokens would need."""
        self.history = None
        if self.parsed is not None:
            self.parsed.close()

    def advance(self, token: int) -> None:
        self.position += 1
        self._output.append(token)
        if self.history is not None:
            self.history.add(token)
        if self.parsed is not None:
            self.parsed = self.parsed.after(token)
