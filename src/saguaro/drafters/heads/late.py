"""Drafting ahead with a head.

The target's states for a round exist only once that round is verified. So a branch that is drafted ahead grows on
*late* states: the head's own outputs, or masks. A hit is sent as it is, and is then *redone* on the target's states
while it is verified, so that the next outcomes are predicted from those. Comparing the two choices at each position
shows how much acceptance the head loses when it is late. The policy weighs that against the wait that it saves.
"""

import msgspec
import numpy as np

from saguaro.arrays import Ints
from saguaro.speculation.messages import Accuracy
from saguaro.speculation.trees import DraftSequence, DraftTrees


class LateChoices:
    def __init__(self) -> None:
        # For each proposal that is being redone: the late choice after its root and after each node, or -1.
        self._by_sequence: dict[DraftSequence, Ints] = {}

    def adopt(self, trees: DraftTrees, seq_index: int, is_late: bool) -> None:
        """Takes a sequence's new proposal. What the head made of a late one is set aside, so its nodes run again."""
        sequence = trees.sequences[seq_index]
        self.forget(sequence)
        if not is_late:
            return
        own = np.flatnonzero(trees.nodes.seq_index == seq_index)
        if not sequence.proposal.from_backup:
            self._by_sequence[sequence] = trees.first_choices(own)
        trees.nodes.slot[own] = -1
        trees.nodes.candidate_row[own] = -1

    def forget(self, sequence: DraftSequence) -> None:
        self._by_sequence.pop(sequence, None)

    def added_to(self, accuracy: Accuracy, trees: DraftTrees, nodes: Ints, tokens: Ints) -> Accuracy:
        """Counts both choices after those of these nodes that were redone. `tokens` are the target's."""
        if not self._by_sequence:
            return accuracy
        late = np.array([self._late_choice(trees, node) for node in nodes.tolist()], np.int64)
        right_when_late = int((late == tokens).sum())
        right_when_redone = int(((late >= 0) & (trees.first_choices(nodes) == tokens)).sum())
        return msgspec.structs.replace(accuracy, right_when_late=right_when_late, right_when_redone=right_when_redone)

    def _late_choice(self, trees: DraftTrees, node: int) -> int:
        seq_index = trees.nodes.seq_index[node]
        choices = self._by_sequence.get(trees.sequences[seq_index])
        return -1 if choices is None else int(choices[node - trees.roots[seq_index]])
