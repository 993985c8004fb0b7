"""All that the algorithm asks of a drafter. Those in drafters/ implement it, and keep whatever state they need."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from saguaro.arrays import Flags, Ints
from saguaro.models.aux_states import NO_AUX_LAYERS
from saguaro.sampling.coupling import Candidates
from saguaro.speculation.messages import Accuracy, States
from saguaro.speculation.trees import DraftSequence, DraftTrees

# A sequence's *backlog* is the verified tokens that the drafter has yet to read. Up to this many are read within its
# next draft step. A sequence with more gets empty proposals until the drafter has caught up, so that it delays nobody.
PREFILL_CHUNK = 32


class Adoption(NamedTuple):
    """A sequence has gained verified tokens, and the tree that is left of it is its next proposal."""

    seq_index: int
    slots: list[int]  # of the accepted path, from the old root up to the new one, which is not among them


class NodeDrafter:
    """Ranks the tokens after nodes of the draft trees. Only `candidates_after` is required."""

    max_children = 1  # how many of a node's candidates it can go on from
    levels_per_pass = 1  # of a branch, that one pass of its model drafts; a step in between only picks tokens
    gives_probabilities = False  # its scores are logarithms of those, and need no calibration
    aux_layers = NO_AUX_LAYERS  # the target's layers whose hidden states it wants
    aux_width = 0  # of all those states together

    def candidates_after(self, trees: DraftTrees, nodes: Ints, proposing: bool) -> Candidates:
        """One draft step: its choice and the top-k candidates after each node. `nodes` are in order of sequence.

        Without `proposing`, they serve only to predict outcomes, and no child will be made from them.
        """
        raise NotImplementedError

    def split_into_steps(self, trees: DraftTrees, nodes: Ints) -> list[Ints]:
        """The steps in which it can run these nodes, of which some may be the ancestors of others."""
        return [nodes]

    def is_sure(self, trees: DraftTrees, nodes: Ints) -> Flags:
        """For a fast drafter: after which of these nodes it would do as well as a model."""
        return np.zeros(len(nodes), np.bool_)

    def open(self, sequence: DraftSequence) -> None:
        """A sequence begins."""

    def close(self, trees: DraftTrees, sequence: DraftSequence) -> None:
        """A sequence has left the trees."""

    def accuracy(self, trees: DraftTrees, nodes: Ints, tokens: Ints) -> Accuracy:
        """Compares its choices after these nodes with the target's tokens. It is asked just before `adopt`."""
        return Accuracy(tested=len(nodes), right=int((trees.first_choices(nodes) == tokens).sum()))

    def adopt(self, trees: DraftTrees, adoptions: Sequence[Adoption]) -> None:
        """These sequences' trees have just been cut down to their proposals."""

    def is_ready(self, sequence: DraftSequence) -> bool:
        """Whether it can draft for the sequence without delaying the others."""
        return self.backlog(sequence) <= PREFILL_CHUNK

    def backlog(self, sequence: DraftSequence) -> int:
        return 0

    def catch_up(self, sequence: DraftSequence, tokens: int) -> bool:
        """Reads that many of the backlog, or returns False if there is no room for them."""
        return True

    def wanted_states(self) -> dict[int, int]:
        """By a sequence's number, the first position whose hidden state it lacks."""
        return {}

    def give_states(self, given: Iterable[States]) -> None:
        """Takes hidden states that it has wanted."""

    def held_pages(self) -> int:
        """KV pages in use, for the server's metrics."""
        return 0
