"""The interface of a user's drafter, and what it works on. adapter.py runs one."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from saguaro.sampling.coupling import Guess


@dataclass(eq=False, slots=True)
class Context:
    """The speculator's copy of a sequence."""

    tokens: list[int]  # the verified ones, and then the proposal that the target is verifying
    verified: int  # how many of the tokens are verified


@dataclass(eq=False, slots=True)
class Branch:
    """One way in which a sequence may go on: the context's tokens up to `fork`, and then `tail`.

    The tail starts with tokens that are assumed to be verified, and ends with those drafted.
    """

    context: Context
    fork: int
    tail: list[int]
    guesses: list[Guess] = field(default_factory=list)  # one for each drafted token

    @property
    def tokens(self) -> list[int]:
        return self.context.tokens[: self.fork] + self.tail

    def append(self, guess: Guess) -> None:
        self.tail.append(int(guess.token))
        self.guesses.append(guess)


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
