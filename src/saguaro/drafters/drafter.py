"""The interface of a drafter inside the engine. drafters/plugin.py has the simpler one that users write to."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from saguaro.arrays import Ints
from saguaro.drafters.forest import DraftSequence, Forest
from saguaro.models.taps import NO_TAPS
from saguaro.sampling.coupling import Guesses


class Adoption(NamedTuple):
    """A sequence has gained verified tokens, and the tree that is left of it is its next proposal."""

    owner: int
    slots: list[int]  # of the accepted path, from the old root up to the new one, which is not among them


class NodeDrafter:
    """Guesses the tokens after nodes of the forest. Only `guess` is required."""

    has_rivals = False  # its guesses list other tokens than its choice, and it can go on from any of them
    drafts_blocks = False  # one pass serves a whole branch, and each later step only picks tokens
    rolls_out = False  # it runs whole branches on a GPU; see drafters/rollout.py
    # The layers of the target whose hidden states it needs. A drafter that has any is a *head*. It gives each sequence
    # `states`, which the engine then fills, and it can guess after a node only once it has guessed after the parent.
    taps = NO_TAPS
    state_width = 0  # of all those layers' states together

    def guess(self, forest: Forest, nodes: Ints, proposing: bool) -> Guesses:
        """Guesses the token after each node, all in one batch. `nodes` are in order of sequence.

        Without `proposing`, the guesses serve only to plan outcomes, and no child will be made from them.
        """
        raise NotImplementedError

    def open(self, sequence: DraftSequence) -> None:
        """A sequence begins."""

    def close(self, forest: Forest, sequence: DraftSequence) -> None:
        """A sequence has left the forest."""

    def adopt(self, forest: Forest, adoptions: Sequence[Adoption]) -> None:
        """The forest has just been cut down to these sequences' proposals."""

    def held_pages(self) -> int:
        """KV pages in use, for the server's metrics."""
        return 0

    def has_states(self, sequence: DraftSequence) -> bool:
        """Whether all that it needs of the target has come, for the verified tokens."""
        return True

    def backlog(self, sequence: DraftSequence) -> int:
        """How many verified tokens it has yet to read."""
        return 0

    def catch_up(self, sequence: DraftSequence, tokens: int) -> bool:
        """Reads that many of the backlog, or returns False if there is no room for them."""
        return True


def lone_guesses(forest: Forest, tokens: Sequence[int] | Ints, scores: Sequence[float] | float = 0.0) -> Guesses:
    """Guesses without rivals. A token of -1 is none."""
    guesses = Guesses.none(len(tokens), forest.candidates)
    guesses.tokens[:, 0] = tokens
    guesses.scores[:, 0] = np.where(guesses.tokens[:, 0] < 0, -np.inf, scores)
    return guesses
