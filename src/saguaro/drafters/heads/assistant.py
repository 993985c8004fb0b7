"""Drafts with Gemma 4's assistant, which attends to the target's own cache and so can only take turns with it."""

import sys
from collections.abc import Sequence

import numpy as np

from saguaro.arrays import Floats, Ints
from saguaro.drafters.heads.head import HeadDrafter
from saguaro.drafters.paged import draw_candidates, merge_candidates
from saguaro.runtime.heads import AssistantRunner
from saguaro.sampling.coupling import Candidates, Coupling
from saguaro.speculation.drafter import Adoption
from saguaro.speculation.trees import DraftSequence, DraftTrees


class AssistantDrafter(HeadDrafter):
    max_children = sys.maxsize

    def __init__(self, runner: AssistantRunner, coupling: Coupling) -> None:
        super().__init__(runner.head)
        self._runner = runner
        self._coupling = coupling
        self._outputs: dict[int, Floats] = {}  # by node, for the round in progress

    def candidates_after(self, trees: DraftTrees, nodes: Ints, proposing: bool) -> Candidates:
        inputs, contexts = [], []
        has_input = np.zeros(len(nodes), np.bool_)
        for index, node in enumerate(nodes.tolist()):
            sequence = trees.sequences[trees.nodes.seq_index[node]]
            states = self._states(sequence)
            start = trees.nodes.branch[node]
            # The target has run every token before the start of the branch.
            length = len(sequence.tokens) - 1 + int(trees.nodes.depth[start])
            if states.end == length:
                parent = int(trees.nodes.parent[node])
                inputs.append(states.between(length - 1, length)[0] if node == start else self._outputs[parent])
                contexts.append((length, states.pages))
                has_input[index] = True
        if not inputs:
            return Candidates.none(len(nodes), trees.num_candidates)
        running = nodes[has_input]
        logits, outputs = self._runner.step(trees.nodes.token[running].tolist(), np.stack(inputs), contexts)
        self._outputs.update(zip(running.tolist(), outputs, strict=True))
        found = draw_candidates(self._coupling, self._runner.backend, logits, trees, running, proposing)
        return merge_candidates([found], has_input, trees.num_candidates)

    def adopt(self, trees: DraftTrees, adoptions: Sequence[Adoption]) -> None:
        self._outputs.clear()
        for seq_index, _ in adoptions:
            sequence = trees.sequences[seq_index]
            self._states(sequence).drop_before(len(sequence.tokens) - 1)

    def _first_wanted(self, sequence: DraftSequence) -> int:
        """The state that chooses the next token."""
        return len(sequence.tokens) - 1

    def _has_verified_states(self, sequence: DraftSequence) -> bool:
        return self._states(sequence).end >= len(sequence.tokens)
