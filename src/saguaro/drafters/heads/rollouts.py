"""The heads that step, on a GPU: their steps run as rollouts (drafters/rollout/drafter.py).

A row of a beam takes its parent's output as its state. Only the device knows the parent, so it gathers the states.
"""

from collections.abc import Iterator

import numpy as np
import torch

from saguaro.arrays import Ints, taken
from saguaro.drafters.heads.assistant import AssistantDrafter
from saguaro.drafters.heads.stepping import SteppingDrafter
from saguaro.drafters.paged import merge_candidates
from saguaro.drafters.rollout.drafter import BeamRows, RolloutDrafter, Rollouts, as_candidates
from saguaro.kv.batch import Batch
from saguaro.ops.backend import Logits
from saguaro.runtime.heads import AssistantRunner, SteppingRunner
from saguaro.sampling.coupling import Candidates
from saguaro.sampling.shared_noise import SharedNoise
from saguaro.speculation.trees import DraftTrees


class SteppingRollouts(RolloutDrafter, SteppingDrafter):
    def __init__(self, runner: SteppingRunner, vocab: int, max_rows: int, num_candidates: int) -> None:
        SteppingDrafter.__init__(self, runner, SharedNoise(), vocab, max_rows)
        Rollouts.__init__(self, runner, max_rows, num_candidates)

    def candidates_after(self, trees: DraftTrees, nodes: Ints, proposing: bool) -> Candidates:
        """The tokens of a proposal that is redone are known, so each depth is launched without reading the last."""
        if proposing:
            return super().candidates_after(trees, nodes, proposing)
        ran, ranked = [], []
        for step in self.split_into_steps(trees, nodes):
            for own, logits in self._run_starts(trees, step):
                ran += own.tolist()
                ranked.append(self._rank(logits, trees.sampling_metadata(own)))
        if not ran:
            return Candidates.none(len(nodes), trees.num_candidates)
        with self._backend.working():
            found = as_candidates(self._download(torch.cat(ranked)))
        row_of = {node: row for row, node in enumerate(ran)}
        rows = np.array([row_of.get(node, -1) for node in nodes.tolist()])
        return merge_candidates([taken(found, rows[rows >= 0])], rows >= 0, trees.num_candidates)

    def _beam_batch(self, trees: DraftTrees, rows: BeamRows) -> Batch:
        self._cover(self._scratch.capacity)
        self._is_true[rows.slots[-1]] = False
        states = self._arrays.take(self._outputs.read(rows.parent_slots), rows.parents)
        return super()._beam_batch(trees, rows)._replace(states=states)


class AssistantRollouts(Rollouts, AssistantDrafter):
    def __init__(self, runner: AssistantRunner, max_rows: int, num_candidates: int) -> None:
        AssistantDrafter.__init__(self, runner, SharedNoise())
        Rollouts.__init__(self, runner, max_rows, num_candidates)

    def _run_starts(self, trees: DraftTrees, starts: Ints) -> Iterator[tuple[Ints, Logits]]:
        running = starts[self._have_inputs(trees, starts)]
        if len(running):
            yield running, self._run(trees, running)

    def _run_beam_rows(self, trees: DraftTrees, rows: BeamRows) -> Logits:
        states = self._arrays.take(self._outputs.read(rows.parent_slots), rows.parents)
        # A row attends to none of its ancestors, so its only private slot is its own.
        chosen = rows.chosen._replace(ancestors=rows.chosen.ancestors[:, -1:])
        contexts = self._contexts(trees, rows.starts)
        logits, outputs = self._runner.step([0] * len(contexts), states, contexts, chosen)
        self._outputs.write(rows.slots[-1], outputs)
        return logits

    def _steps_that_fit(self, trees: DraftTrees, starts: Ints, steps: int) -> int:
        """Every step has the position of the first."""
        return steps

    def _reserve_slots(self, trees: DraftTrees, count: int) -> Ints:
        free = AssistantDrafter._reserve_slots(self, trees, count)
        self._rolled.cover(self._used_slots)
        return free
