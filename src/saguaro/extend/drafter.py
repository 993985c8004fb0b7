"""The interface of a user's drafter, and what it works on. extend/adapter.py runs one."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from saguaro.grammars.prefix import Prefix
from saguaro.sampling.coupling import Guess
from saguaro.sampling.state import ResolvedSamplingParams, Sampler, Stream


@dataclass(frozen=True, slots=True)
class SamplerState:
    """A sequence's sampling before the token at `position`."""

    sampling_params: ResolvedSamplingParams
    position: int
    parsed: Prefix | None  # the output so far, if it is held to a grammar

    @staticmethod
    def of(sampler: Sampler) -> "SamplerState":
        return SamplerState(sampler.sampling_params, sampler.position, sampler.parsed)

    def after(self, token: int) -> "SamplerState":
        return SamplerState(self.sampling_params, self.position + 1, self.parsed and self.parsed.after(int(token)))

    def along(self, tokens: Iterable[int]) -> list["SamplerState"]:
        """This state, and the one after each token."""
        return list(itertools.accumulate(tokens, SamplerState.after, initial=self))

    def rules_out(self, token: int) -> bool:
        return self.parsed is not None and not self.parsed.admits(token, self.sampling_params.end_ids)

    def key(self, stream: Stream) -> int:
        return self.sampling_params.key_at(self.position, stream)


@dataclass(eq=False, slots=True)
class Context:
    """The speculator's copy of a sequence."""

    tokens: list[int]  # the verified ones, and then the proposal that the target is verifying
    state: SamplerState  # after the verified tokens

    @property
    def verified(self) -> int:
        """How many of the tokens are verified."""
        return self.state.position

    @property
    def line(self) -> list[int]:
        """Another name for `tokens`, which plug-ins may use."""
        return self.tokens

    @line.setter
    def line(self, tokens: list[int]) -> None:
        self.tokens = tokens


@dataclass(eq=False, slots=True)
class Branch:
    """One way in which a sequence may go on: the context's tokens up to `fork`, and then `tail`.

    The tail starts with tokens that are assumed to be verified, and ends with those drafted.
    """

    context: Context
    fork: int
    tail: list[int]
    state: SamplerState  # after the tail
    fan_outs: Sequence[int] = ()  # the bonus tokens that will be cached at each drafted position
    guesses: list[Guess] = field(default_factory=list)  # one for each drafted token
    chances: list[float] = field(default_factory=list)  # that it is accepted that far, where estimated
    ended: bool = False  # the drafter has no more to offer

    @property
    def tokens(self) -> list[int]:
        return self.context.tokens[: self.fork] + self.tail

    @property
    def origin(self) -> int:
        """The position of its first drafted token."""
        return self.state.position - len(self.guesses)

    @property
    def fan_out(self) -> int:
        return self.fan_outs[len(self.guesses)] if len(self.guesses) < len(self.fan_outs) else 0

    def append(self, guess: Guess) -> None:
        self.tail.append(int(guess.token))
        self.guesses.append(guess)
        self.state = self.state.after(guess.token)


class Drafter:
    """Guesses tokens. Only `guess` is required; the rest is for drafters that keep state."""

    def guess(self, branches: Sequence[Branch]) -> Sequence[Guess | None]:
        """The next token of each branch, or None to end it. All come in one call, as one batch."""
        raise NotImplementedError

    def open(self, context: Context) -> None:
        """A sequence begins."""

    def close(self, context: Context) -> None:
        """A sequence ends, with all its branches."""

    def adopt(self, branch: Branch) -> None:
        """The context's tokens have just become this branch's. Its other branches are over."""

    def held_pages(self) -> int:
        """KV pages in use, for the server's metrics."""
        return 0

    def backlog(self, context: Context) -> int:
        """How many verified tokens it has yet to read."""
        return 0

    def catch_up(self, context: Context, tokens: int) -> bool:
        """Reads that many of the backlog, or returns False if there is no room for them."""
        return True
