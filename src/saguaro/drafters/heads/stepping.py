"""Drafts with a head that steps a token at a time: EAGLE-3, or a model's own MTP head.

The row of a token takes the state of the position before it. That is the target's if it has come, and the row is
then *true*. Otherwise it is the head's own output for the parent node. Only true rows are kept, so the accepted
tokens run again in the next round.

Drafting ahead (late.py), a branch grows on the head's own outputs from its very start.
"""

from collections.abc import Sequence

import numpy as np

from saguaro.arrays import Flags, Ints
from saguaro.drafters.heads.head import HeadDrafter, Stretch
from saguaro.drafters.model import ModelDrafter
from saguaro.drafters.paged import Read
from saguaro.kv.batch import Batch, OwnArray
from saguaro.ops.backend import Logits
from saguaro.runtime.heads import SteppingRunner
from saguaro.runtime.states import HeadOutputs
from saguaro.sampling.coupling import Coupling
from saguaro.speculation.drafter import Adoption
from saguaro.speculation.trees import DraftSequence, DraftTrees


class SteppingDrafter(HeadDrafter, ModelDrafter[SteppingRunner]):
    """The first token has no state before it, and so no row. The head's position p is that of the state p."""

    def __init__(self, runner: SteppingRunner, coupling: Coupling, vocab: int, max_rows: int) -> None:
        HeadDrafter.__init__(self, runner)
        ModelDrafter.__init__(self, runner, coupling, vocab, max_rows)
        # Both by the slot of a node that has run.
        self._outputs = HeadOutputs(self._arrays, runner.head.state_width)
        self._is_true: Flags = np.empty(0, np.bool_)

    def split_into_steps(self, trees: DraftTrees, nodes: Ints) -> list[Ints]:
        """A node is fed with its parent's output, so each depth takes a step."""
        depths = trees.nodes.depth[nodes]
        return [nodes[depths == depth] for depth in np.unique(depths)]

    def adopt(self, trees: DraftTrees, adoptions: Sequence[Adoption]) -> None:
        kept = []
        for seq_index, slots in adoptions:
            kept.append(Adoption(seq_index, np.where(self._ran_true(np.array(slots)), slots, -1).tolist()))
            root_slot = trees.nodes.slot[trees.roots[[seq_index]]]
            self._late_choices.adopt(trees, seq_index, is_late=not self._ran_true(root_slot).all())
        super().adopt(trees, kept)

    def _prepare_pass(self, trees: DraftTrees, nodes: Ints) -> tuple[Batch, list[Read], Ints]:
        """A true row must not attend to rows that ran on the head's own states, so those run again with it."""
        true_nodes = nodes[self._have_states(trees, nodes)]
        if len(true_nodes):
            ancestors = trees.lineage(true_nodes).ravel()
            trees.nodes.slot[ancestors[~self._ran_true(trees.nodes.slot[ancestors])]] = -1
        return super()._prepare_pass(trees, nodes)

    def _prompt_to_read(self, sequence: DraftSequence) -> list[int]:
        return sequence.tokens[1:]

    def _first_wanted(self, sequence: DraftSequence) -> int:
        return self._tables[sequence].length

    def _has_verified_states(self, sequence: DraftSequence) -> bool:
        return 0 < self._length(sequence) <= self._states(sequence).end

    def _readable(self, sequence: DraftSequence) -> int:
        return max(0, min(super()._readable(sequence), self._states(sequence).end))

    def _prefix_key(self, sequence: DraftSequence) -> list[int]:
        """The first token has no row, but every state depends on it. So it is folded into the first row's number."""
        key = self._text(sequence)
        if key:
            key[0] += (1 + sequence.tokens[0]) * self._vocab
        return key

    def _publish(self, sequence: DraftSequence) -> None:
        super()._publish(sequence)
        self._states(sequence).drop_before(self._tables[sequence].length)

    def _batch_of(self, reads: list[Read]) -> Batch:
        stretches = [(sequence, span.start, span.settled) for sequence, span in reads]
        return super()._batch_of(reads)._replace(states=self._own_states(stretches))

    def _with_nodes(self, batch: Batch, trees: DraftTrees, rows: Ints, outputs: Ints) -> Batch:
        nodes = trees.nodes
        self._cover(self._scratch.capacity)
        states = self._outputs.read(nodes.slot[nodes.parent[rows]])
        is_true = self._have_states(trees, rows)
        self._is_true[nodes.slot[rows]] = is_true
        seq_indices = nodes.seq_index[rows[is_true]]
        shared = np.array([self._length(sequence) - 1 for sequence in trees.sequences])
        positions = shared[seq_indices] + nodes.depth[rows[is_true]]
        each = zip(seq_indices.tolist(), positions.tolist(), strict=True)
        stretches = [(trees.sequences[seq_index], at, at + 1) for seq_index, at in each]
        self._arrays.put(states, np.flatnonzero(is_true), self._own_states(stretches))
        whole = super()._with_nodes(batch, trees, rows, outputs)
        return whole._replace(states=self._arrays.join([batch.states, states]))

    def _logits(self, batch: Batch, slots: Ints) -> Logits:
        logits, outputs = self._runner.step(batch)
        self._outputs.write(slots, outputs)
        return logits

    def _own_states(self, stretches: list[Stretch]) -> OwnArray:
        if not stretches:
            return self._arrays.zeros(0, self._runner.head.state_width)
        return self._runner.own_states(self._aux_states(stretches))

    def _have_states(self, trees: DraftTrees, nodes: Ints) -> Flags:
        """For each node, whether the target's state of the position before it has come."""
        depths = np.array([self._states(one).end - self._length(one) for one in trees.sequences], np.int64)
        return trees.nodes.depth[nodes] <= depths[trees.nodes.seq_index[nodes]]

    def _ran_true(self, slots: Ints) -> Flags:
        # A node that has not run has the slot -1, and so finds the entry that is appended.
        return np.append(self._is_true, False)[slots]

    def _cover(self, slots: int) -> None:
        if (more := slots - len(self._is_true)) > 0:
            self._outputs.cover(slots)
            self._is_true = np.pad(self._is_true, (0, more))
