"""Drafts with a head that steps a token at a time: EAGLE-3, or a model's own MTP head.

The row of a token takes the state of the position before it. That is the target's if it has come, and the row is
then *true*. Otherwise it is the head's own output for the parent node. Only true rows are kept, so the accepted
tokens run again in the next round.

Drafting ahead, no state of the round that is being verified has come yet, and a branch grows on *late* states
from its very start. On a hit it is sent as it is, and runs again afterwards, while the target verifies it.
"""

from collections.abc import Sequence

import numpy as np

from saguaro.arrays import Flags, Floats, Ints
from saguaro.drafters.heads.received import ReceivedStates
from saguaro.drafters.model import ModelDrafter
from saguaro.drafters.paged import Read, table_of
from saguaro.kv.batch import Batch
from saguaro.ops.backend import Logits
from saguaro.runtime.heads import SteppingRunner
from saguaro.sampling.coupling import Candidates, Coupling
from saguaro.speculation.drafter import Adoption
from saguaro.speculation.trees import DraftSequence, DraftTrees, states_of


class HeadDrafter(ModelDrafter[SteppingRunner]):
    """The first token has no state before it, and so no row. The head's position p is that of the state p."""

    def __init__(self, runner: SteppingRunner, coupling: Coupling, vocab: int, max_rows: int) -> None:
        super().__init__(runner, coupling, vocab, max_rows)
        self.aux_layers, self.state_width = runner.head.aux_layers, runner.head.aux_width
        # Both by the slot of a node that has run.
        self._outputs: Floats = np.empty((0, runner.head.state_width), np.float32)
        self._is_true: Flags = np.empty(0, np.bool_)

    def open(self, sequence: DraftSequence) -> None:
        sequence.skipped = range(1)
        super().open(sequence)
        sequence.states = ReceivedStates(table_of(sequence).length, self.state_width)

    def has_states(self, sequence: DraftSequence) -> bool:
        return 0 < sequence.abridged_length <= states_of(sequence).end

    def candidates_after(self, trees: DraftTrees, nodes: Ints, proposing: bool) -> Candidates:
        """A true row must not attend to rows that ran on the head's own states, so those run again with it."""
        true_nodes = nodes[self._have_states(trees, nodes)]
        if len(true_nodes):
            ancestors = trees.lineage(true_nodes).ravel()
            trees.nodes.slot[ancestors[~self._ran_true(trees.nodes.slot[ancestors])]] = -1
        return super().candidates_after(trees, nodes, proposing)

    def adopt(self, trees: DraftTrees, adoptions: Sequence[Adoption]) -> None:
        kept = []
        for seq_index, slots in adoptions:
            kept.append(Adoption(seq_index, np.where(self._ran_true(np.array(slots)), slots, -1).tolist()))
            root_slot = trees.nodes.slot[trees.roots[[seq_index]]]
            if not self._ran_true(root_slot).all():
                trees.discard_late_work(seq_index)
        super().adopt(trees, kept)

    def _readable(self, sequence: DraftSequence) -> int:
        return max(0, min(super()._readable(sequence), states_of(sequence).end))

    def _prefix_key(self, sequence: DraftSequence) -> list[int]:
        """The first token has no row, but every state depends on it. So it is folded into the first row's number."""
        key = sequence.abridged
        if key:
            key[0] += (1 + sequence.tokens[0]) * self._vocab
        return key

    def _publish(self, sequence: DraftSequence) -> None:
        super()._publish(sequence)
        states_of(sequence).drop_before(table_of(sequence).length)

    def _batch_of(self, reads: list[Read]) -> Batch:
        aux_states = [states_of(sequence).between(span.start, span.settled) for sequence, span in reads]
        return super()._batch_of(reads)._replace(states=self._own_states(aux_states))

    def _with_nodes(self, batch: Batch, trees: DraftTrees, rows: Ints, outputs: Ints) -> Batch:
        nodes = trees.nodes
        self._cover(self._scratch.capacity)
        states = self._outputs[nodes.slot[nodes.parent[rows]]]
        is_true = self._have_states(trees, rows)
        self._is_true[nodes.slot[rows]] = is_true
        seq_indices = nodes.seq_index[rows[is_true]]
        shared = np.array([sequence.abridged_length - 1 for sequence in trees.sequences])
        positions = shared[seq_indices] + nodes.depth[rows[is_true]]
        each = zip(seq_indices.tolist(), positions.tolist(), strict=True)
        aux_states = [states_of(trees.sequences[seq_index]).between(at, at + 1) for seq_index, at in each]
        states[is_true] = self._own_states(aux_states)
        assert batch.states is not None
        whole = super()._with_nodes(batch, trees, rows, outputs)
        return whole._replace(states=np.concatenate([batch.states, states]))

    def _logits(self, batch: Batch, slots: Ints) -> Logits:
        logits, self._outputs[slots] = self._runner.step(batch)
        return logits

    def _own_states(self, aux_states: list[Floats]) -> Floats:
        return self._runner.own_states(np.concatenate(aux_states)) if aux_states else self._outputs[:0]

    def _have_states(self, trees: DraftTrees, nodes: Ints) -> Flags:
        """For each node, whether the target's state of the position before it has come."""
        depths = np.array([states_of(one).end - one.abridged_length for one in trees.sequences], np.int64)
        return trees.nodes.depth[nodes] <= depths[trees.nodes.seq_index[nodes]]

    def _ran_true(self, slots: Ints) -> Flags:
        # A node that has not run has the slot -1, and so finds the entry that is appended.
        return np.append(self._is_true, False)[slots]

    def _cover(self, slots: int) -> None:
        if (more := slots - len(self._is_true)) > 0:
            self._outputs = np.pad(self._outputs, ((0, more), (0, 0)))
            self._is_true = np.pad(self._is_true, (0, more))
