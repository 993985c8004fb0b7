"""The interface of a drafter inside the engine. extend/drafter.py has the simpler one that users write to."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from saguaro.arrays import Ints
from saguaro.models.aux_states import NO_AUX_LAYERS
from saguaro.sampling.coupling import Candidates
from saguaro.speculation.trees import DraftSequence, DraftTrees


class Adoption(NamedTuple):
    """A sequence has gained verified tokens, and the tree that is left of it is its next proposal."""

    seq_index: int
    slots: list[int]  # of the accepted path, from the old root up to the new one, which is not among them


class NodeDrafter:
    """Guesses the tokens after nodes of the forest. Only `guess` is required."""

    has_rivals = False  # its guesses list other tokens than its choice, and it can go on from any of them
    drafts_blocks = False  # one pass serves a whole branch, and each later step only picks tokens
    rolls_out = False  # it runs whole branches on a GPU; see drafters/rollout/drafter.py
    # The layers of the target whose hidden states it needs. A drafter that has any is a *head*. It gives each sequence
    # `states`, which the engine then fills, and it can guess after a node only once it has guessed after the parent.
    aux_layers = NO_AUX_LAYERS
    state_width = 0  # of all those layers' states together

    def candidates_after(self, trees: DraftTrees, nodes: Ints, proposing: bool) -> Candidates:
        """Guesses the token after each node, all in one batch. `nodes` are in order of sequence.

        Without `proposing`, the guesses serve only to plan outcomes, and no child will be made from them.
        """
        raise NotImplementedError

    def open(self, sequence: DraftSequence) -> None:
        """A sequence begins."""

    def close(self, trees: DraftTrees, sequence: DraftSequence) -> None:
        """A sequence has left the forest."""

    def adopt(self, trees: DraftTrees, adoptions: Sequence[Adoption]) -> None:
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


def single_candidates(
    trees: DraftTrees, tokens: Sequence[int] | Ints, scores: Sequence[float] | float = 0.0
) -> Candidates:
    """Guesses without rivals. A token of -1 is none."""
    candidates = Candidates.none(len(tokens), trees.num_candidates)
    candidates.tokens[:, 0] = tokens
    candidates.scores[:, 0] = np.where(candidates.tokens[:, 0] < 0, -np.inf, scores)
    return candidates
