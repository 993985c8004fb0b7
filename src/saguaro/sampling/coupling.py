"""The interface of a coupling: how a draft's choice and the target's are tied together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from saguaro.arrays import Ints
from saguaro.ops.backend import Logits, Ranking, SamplingBackend
from saguaro.sampling.metadata import SamplingMetadata


class Sparse(msgspec.Struct, array_like=True, frozen=True):
    """The very distribution that a token was drawn from."""

    tokens: list[int]
    probabilities: list[float]


@dataclass(slots=True)
class Guess:
    """A drafter's choice at one position, as a plug-in gives and sees it.

    `candidates` are the tokens that the target may choose instead, likeliest first, with `scores`
    on the scale of logits. They may include `token`. Without `q`, the token counts as certain.
    """

    token: int
    candidates: Sequence[int] = ()
    scores: Sequence[float] = ()
    q: Sparse | None = None


class Drafted(NamedTuple):
    """A proposed token, as rejection sampling tests it."""

    token: int
    q: Sparse | None


class Candidates(NamedTuple):
    """A drafter's top-k tokens in several rows. A row has its choice first, and then the others, likeliest first."""

    tokens: Ints  # [rows, candidates], padded with -1; all -1 where it has no choice
    scores: NDArray[np.float32]  # on the scale of logits, padded with minus infinity
    q: NDArray[np.object_]  # [rows]: the Sparse that the choice was drawn from, or None

    @staticmethod
    def none(rows: int, num_candidates: int) -> "Candidates":
        shape = (rows, num_candidates)
        return Candidates(np.full(shape, -1), np.full(shape, -np.inf, np.float32), np.full(rows, None))

    @staticmethod
    def single(tokens: Sequence[int], num_candidates: int, scores: Sequence[float] | float = 0.0) -> "Candidates":
        """A choice in each row, and no other candidate. A token of -1 is no choice."""
        candidates = Candidates.none(len(tokens), num_candidates)
        candidates.tokens[:, 0] = tokens
        candidates.scores[:, 0] = np.where(candidates.tokens[:, 0] < 0, -np.inf, scores)
        return candidates

    @staticmethod
    def choosing(choices: Ints, ranking: Ranking) -> "Candidates":
        """Puts each row's choice before its ranking. One that is not ranked scores just below the last that is."""
        tokens, scores = ranking
        for row in np.flatnonzero(choices != tokens[:, 0]).tolist():
            choice, ranked = choices[row], tokens[row].tolist()
            if choice < 0:
                tokens[row], scores[row] = -1, -np.inf
                continue
            if choice in ranked:
                place = ranked.index(choice)
                score = scores[row, place]
            else:
                place = len(ranked) - 1
                score = scores[row][tokens[row] >= 0].min(initial=1) - 1
            tokens[row, : place + 1] = [choice, *ranked[:place]]
            scores[row, : place + 1] = [score, *scores[row, :place]]
        return Candidates(tokens, scores, np.full(len(tokens), None))


class Proposing(NamedTuple):
    """What is settled about each row before its token is drawn."""

    levels: Ints  # [rows]: how many tokens of the proposal come before it
    fan_outs: Sequence[Sequence[int]]  # by sequence and level: how many bonus tokens will be cached there


class Coupling(Protocol):
    """Both methods may overwrite the logits."""

    allows_trees: bool  # the target's token does not depend on what was proposed

    def draft(
        self,
        backend: SamplingBackend,
        logits: Logits,
        metadata: SamplingMetadata,
        num_candidates: int,
        proposing: Proposing | None,
    ) -> Candidates:
        """The draft's choice in each row. Without `proposing` only the ranking is wanted, to plan with."""

    def decide(
        self, backend: SamplingBackend, logits: Logits, metadata: SamplingMetadata, drafted: Mapping[int, Drafted]
    ) -> list[int]:
        """The target's token in each row, or -1 where none can be drawn.

        Each has exactly the target's distribution. `drafted` has the token that a chain proposes after
        a row, and that token is accepted if it comes back.
        """
