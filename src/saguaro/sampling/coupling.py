"""The interface of a coupling: how a draft's choice and the target's are tied together."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import msgspec

from saguaro.ops.backend import Backend, Logits
from saguaro.sampling.state import SamplerState


class Sparse(msgspec.Struct, array_like=True, frozen=True):
    """The very distribution that a token was drawn from."""

    tokens: list[int]
    probabilities: list[float]


@dataclass(slots=True)
class Guess:
    """A drafter's choice at one position.

    `candidates` are the tokens that the target may choose instead, likeliest first, with `scores`
    on the scale of logits. They may include `token`. Without `q`, the token counts as certain.
    """

    token: int
    candidates: Sequence[int] = ()
    scores: Sequence[float] = ()
    q: Sparse | None = None


class Drafted(NamedTuple):
    token: int
    q: Sparse | None


class Site(Protocol):
    """Where a guess is made. All of it is settled before the token is drawn."""

    @property
    def state(self) -> SamplerState: ...

    @property
    def origin(self) -> int:
        """The position at which the proposal starts, which names its round."""

    @property
    def fan_out(self) -> int:
        """How many bonus tokens will be cached here."""


class Coupling(Protocol):
    """Both methods may overwrite the logits."""

    def guess(self, backend: Backend, logits: Logits, sites: Sequence[Site], candidates: int) -> list[Guess | None]:
        """The draft's choice in each row, or None where no token can be drawn."""

    def decide(
        self,
        backend: Backend,
        logits: Logits,
        states: Sequence[SamplerState],
        drafted: Sequence[Drafted | None],
    ) -> list[int]:
        """The target's token in each row, or -1 where none can be drawn.

        Each has exactly the target's distribution. A drafted token is accepted if it comes back.
        """


def ranked_guess(token: int, candidates: list[int], scores: list[float]) -> Guess | None:
    """A guess from one row of a Ranking, without its empty places."""
    if token < 0:
        return None
    count = candidates.index(-1) if candidates[-1] < 0 else len(candidates)
    return Guess(token, candidates[:count], scores[:count])
