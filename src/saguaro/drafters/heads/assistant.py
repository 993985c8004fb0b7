"""Drafts with Gemma 4's assistant, which attends to the target's own cache and so can only take turns with it."""

import sys
from collections.abc import Sequence

import numpy as np

from saguaro.arrays import Flags, Ints
from saguaro.drafters.heads.head import HeadDrafter
from saguaro.drafters.paged import draw_candidates, merge_candidates
from saguaro.ops.backend import Logits
from saguaro.runtime.heads import AssistantRunner, Context
from saguaro.runtime.states import HeadOutputs
from saguaro.sampling.coupling import Candidates, Coupling
from saguaro.speculation.drafter import Adoption
from saguaro.speculation.trees import DraftSequence, DraftTrees


class AssistantDrafter(HeadDrafter):
    """It keeps no keys or values. A node's slot only holds its output, and all are free again after a round."""

    max_children = sys.maxsize

    def __init__(self, runner: AssistantRunner, coupling: Coupling) -> None:
        HeadDrafter.__init__(self, runner)
        self._runner = runner
        self._coupling = coupling
        self._outputs = HeadOutputs(self._arrays, runner.head.state_width)
        self._used_slots = 0

    def candidates_after(self, trees: DraftTrees, nodes: Ints, proposing: bool) -> Candidates:
        has_input = self._have_inputs(trees, nodes)
        running = nodes[has_input]
        if not len(running):
            return Candidates.none(len(nodes), trees.num_candidates)
        logits = self._run(trees, running)
        found = draw_candidates(self._coupling, self._runner.backend, logits, trees, running, proposing)
        return merge_candidates([found], has_input, trees.num_candidates)

    def adopt(self, trees: DraftTrees, adoptions: Sequence[Adoption]) -> None:
        trees.nodes.slot[:] = -1
        self._used_slots = 0
        for seq_index, _ in adoptions:
            sequence = trees.sequences[seq_index]
            self._states(sequence).drop_before(len(sequence.tokens) - 1)

    def _run(self, trees: DraftTrees, running: Ints) -> Logits:
        """A branch's start takes the target's state, and any other node its parent's output."""
        nodes = trees.nodes
        nodes.slot[running] = self._reserve_slots(trees, len(running))
        contexts = self._contexts(trees, running)
        states = self._outputs.read(nodes.slot[nodes.parent[running]])
        if starts := np.flatnonzero(nodes.level[running] == 0).tolist():
            each = [(trees.sequences[nodes.seq_index[running[row]]], contexts[row][0]) for row in starts]
            self._arrays.put(states, starts, self._aux_states((sequence, end - 1, end) for sequence, end in each))
        logits, outputs = self._runner.step(nodes.token[running].tolist(), states, contexts)
        self._outputs.write(nodes.slot[running], outputs)
        return logits

    def _reserve_slots(self, trees: DraftTrees, count: int) -> Ints:
        self._used_slots += count
        self._outputs.cover(self._used_slots)
        return np.arange(self._used_slots - count, self._used_slots)

    def _contexts(self, trees: DraftTrees, nodes: Ints) -> list[Context]:
        """The target has run every token before the start of a node's branch."""
        sequences = [trees.sequences[seq_index] for seq_index in trees.nodes.seq_index[nodes].tolist()]
        each = zip(sequences, trees.nodes.depth[trees.nodes.branch[nodes]].tolist(), strict=True)
        return [(len(sequence.tokens) - 1 + depth, self._states(sequence).pages) for sequence, depth in each]

    def _have_inputs(self, trees: DraftTrees, nodes: Ints) -> Flags:
        """For each node, whether the state that chose the start of its branch has come."""
        depths = np.array([self._states(one).end - len(one.tokens) + 1 for one in trees.sequences], np.int64)
        has_input: Flags = trees.nodes.depth[trees.nodes.branch[nodes]] == depths[trees.nodes.seq_index[nodes]]
        return has_input

    def _first_wanted(self, sequence: DraftSequence) -> int:
        """The state that chooses the next token."""
        return len(sequence.tokens) - 1

    def _has_verified_states(self, sequence: DraftSequence) -> bool:
        return self._states(sequence).end >= len(sequence.tokens)
