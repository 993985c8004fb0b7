"""The interface of a planner for chains, and what it sees. The paper's planners and a user's have this form."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from saguaro.sampling.coupling import Guess
from saguaro.speculation.planners.planner import even_fan_outs


class Outcome(NamedTuple):
    """What a verification comes to."""

    accepted: int  # how many of the proposal's tokens
    bonus: int  # the token that the target chooses after them


@dataclass(frozen=True)
class Speculation:
    """A proposal that is being verified."""

    tokens: Sequence[int]
    guesses: Sequence[Guess]  # the primary drafter's, at each token and at the position after them
    from_backup: bool  # a drafter other than the primary chose the tokens
    sampled: bool  # the temperature is above 0

    def rivals(self, accepted: int) -> list[int]:
        """The possible bonus tokens after that many acceptances, likeliest first."""
        # Had the target chosen the token that was sent, it would have accepted one more.
        sent = self.tokens[accepted] if accepted < len(self.tokens) else None
        return [token for token in self.guesses[accepted].candidates if token != sent]


class Planner:
    """Chooses the outcomes to draft ahead for. Only `plan` is required."""

    def plan(self, speculation: Speculation, budget: int) -> Sequence[Outcome]:
        """At most `budget` outcomes."""
        raise NotImplementedError

    def observe(self, speculation: Speculation, outcome: Outcome) -> None:
        """Learns what came of a speculation that it planned for."""

    def fan_outs(self, lookahead: int, budget: int) -> Sequence[int]:
        """How many bonus tokens it expects to cache at each accepted length, before any token is drawn."""
        return even_fan_outs(lookahead, budget)


def top_rivals(speculation: Speculation, fan_outs: Sequence[int]) -> list[Outcome]:
    """The outcomes with the `fan_outs[k]` likeliest bonus tokens at each accepted length k."""
    return [Outcome(k, bonus) for k, count in enumerate(fan_outs) for bonus in speculation.rivals(k)[:count]]
