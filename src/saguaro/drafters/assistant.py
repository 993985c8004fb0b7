"""Drafts with Gemma 4's assistant, which attends to the target's own cache and so can only take turns with it."""

from collections.abc import Sequence

import numpy as np

from saguaro.arrays import Floats, Ints
from saguaro.drafters.drafter import Adoption, NodeDrafter
from saguaro.drafters.forest import DraftSequence, Forest, states_of
from saguaro.drafters.paged import draw_guesses, merge_guesses
from saguaro.drafters.received import ReceivedStates
from saguaro.runtime.heads import AssistantRunner
from saguaro.sampling.coupling import Coupling, Guesses


class AssistantDrafter(NodeDrafter):
    has_rivals = True

    def __init__(self, runner: AssistantRunner, coupling: Coupling) -> None:
        self._runner = runner
        self._coupling = coupling
        self.taps, self.state_width = runner.head.taps, runner.head.tapped_width
        self._outputs: dict[int, Floats] = {}  # by node, for the round in progress

    def open(self, sequence: DraftSequence) -> None:
        """The first state that it needs is the one that chooses the next token."""
        sequence.states = ReceivedStates(len(sequence.tokens) - 1, self.state_width)

    def has_states(self, sequence: DraftSequence) -> bool:
        return states_of(sequence).end >= len(sequence.tokens)

    def guess(self, forest: Forest, nodes: Ints, proposing: bool) -> Guesses:
        inputs, contexts = [], []
        has_input = np.zeros(len(nodes), np.bool_)
        for index, node in enumerate(nodes.tolist()):
            sequence = forest.sequences[forest.nodes.owner[node]]
            states = states_of(sequence)
            start = forest.nodes.branch[node]
            # The target has run every token before the start of the branch.
            length = len(sequence.tokens) - 1 + int(forest.nodes.depth[start])
            if states.end == length:
                parent = int(forest.nodes.parent[node])
                inputs.append(states.between(length - 1, length)[0] if node == start else self._outputs[parent])
                contexts.append((length, states.pages))
                has_input[index] = True
        if not inputs:
            return Guesses.none(len(nodes), forest.candidates)
        running = nodes[has_input]
        logits, outputs = self._runner.step(forest.nodes.token[running].tolist(), np.stack(inputs), contexts)
        self._outputs.update(zip(running.tolist(), outputs, strict=True))
        found = draw_guesses(self._coupling, self._runner.backend, logits, forest, running, proposing)
        return merge_guesses([found], has_input, forest.candidates)

    def adopt(self, forest: Forest, adoptions: Sequence[Adoption]) -> None:
        self._outputs.clear()
        for owner, _ in adoptions:
            sequence = forest.sequences[owner]
            states_of(sequence).drop_before(len(sequence.tokens) - 1)
