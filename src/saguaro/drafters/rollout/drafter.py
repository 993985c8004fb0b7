"""Drafts on a GPU. A *rollout* runs every step of some branches on the device, and the host reads it once.

Step by step, the host would wait for each draw before it could name the next step's nodes. Here the device names
them, by a beam search (ops/cuda/beam.py). Beforehand, the host knows all of a beam's row but its token: its depth,
its noise and its slot. The rows that have run then become nodes of the draft trees (tree_builder.py).
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from saguaro.arrays import Doubles, Flags, Ints
from saguaro.drafters.model import ModelDrafter
from saguaro.drafters.rollout.slots import Beams, RolledSlots
from saguaro.kv.batch import POSITION, PRIVATE_AT, SLOT, Batch, ChosenOnDevice
from saguaro.ops import transfers
from saguaro.ops.backend import Logits, Ranking
from saguaro.ops.cuda.backend import CudaBackend
from saguaro.ops.cuda.beam import Beam
from saguaro.ops.cuda.draw import as_ranking
from saguaro.runtime.runner import Runner
from saguaro.sampling.coupling import Candidates
from saguaro.sampling.metadata import SamplingMetadata, process_logits
from saguaro.sampling.shared_noise import SharedNoise
from saguaro.speculation.drafter import NodeDrafter
from saguaro.speculation.trees import DraftTrees


class Step(NamedTuple):
    """One that has been launched and not yet read."""

    slots: Ints
    parent_slots: Ints  # those of the step before
    edges: Tensor  # [rows, 2]: a row of that step, and the token after it
    ranked: Tensor


class BeamRows(NamedTuple):
    """The rows of a step after a rollout's first."""

    starts: Ints  # the node at which each row's branch starts
    slots: Ints  # [steps, rows]: of the beam's steps so far, and last of this one
    parent_slots: Ints  # those of the step before
    parents: Tensor  # each row's parent, as a row of that step
    chosen: ChosenOnDevice


@dataclass(frozen=True)
class BeamMetadata(SamplingMetadata):
    """For rows that lie below the nodes that it names, along paths of tokens that only the device knows."""

    whole_paths: Tensor

    @property
    def paths(self) -> Tensor:
        return self.whole_paths

    def paths_within(self, windows: Ints) -> Tensor:
        """A window that is shorter than a path is rare, and a draft is free to penalise more than the target."""
        return self.whole_paths


def as_candidates(ranked: Doubles) -> Candidates:
    """Takes what `choose_and_rank` made, once it is on the host."""
    tokens, scores = as_ranking(ranked)
    return Candidates.choosing(tokens[:, 0], Ranking(tokens[:, 1:], scores[:, 1:]))


class Rollouts(NodeDrafter, ABC):
    """It comes first among a drafter's bases. A single step, as for a plan or a grammar, is left to the others."""

    def __init__(self, runner: Runner, max_rows: int, num_candidates: int) -> None:
        assert isinstance(runner.backend, CudaBackend)
        self._backend = runner.backend
        self._embedded_tokens = runner.vocab
        self._max_rows = max_rows
        self._num_candidates = num_candidates
        self._rolled = RolledSlots(num_candidates)
        self._unread: list[Step] = []
        self._last_launch = transfers.Marker(self._backend.device)

    def roll_out(self, trees: DraftTrees, starts: Ints, steps: int, beam_width: int) -> list[int]:
        """Launches a step for these starts of branches, and up to `steps` more. Returns the rows of each."""
        starts = starts[trees.nodes.seq_index[starts].argsort(kind="stable")][: self._max_rows]
        passes = [
            (own, self._rank(logits, trees.sampling_metadata(own))) for own, logits in self._run_starts(trees, starts)
        ]
        if not passes:
            return []
        ran, ranked = zip(*passes, strict=True)
        starts = np.concatenate(ran)

        slots = self._beam_slots(trees, starts, steps, beam_width)
        start_slots = trees.nodes.slot[starts]
        self._rolled.claim(start_slots, start_slots, level=0)
        with self._backend.working():
            no_edges = torch.zeros(len(starts), 2, dtype=torch.int64, device=self._backend.device)
            self._unread.append(Step(start_slots, np.array([-1]), no_edges, torch.cat(ranked)))
        if len(slots):
            self._run_beams(trees, starts, slots)
        with self._backend.working():
            self._last_launch = transfers.Marker(self._backend.device)
        return [len(starts), *map(len, slots)]

    def is_running(self) -> bool:
        """Whether `read` would have to wait."""
        with self._backend.working():
            return bool(self._unread) and not self._last_launch.is_passed()

    def read(self) -> None:
        """Takes in all that has been launched, in one copy."""
        if not self._unread:
            return
        steps, self._unread = self._unread, []
        slots, parent_slots, edges, ranked = zip(*steps, strict=True)
        with self._backend.working():
            table = self._download(torch.cat([torch.cat(edges)[:, None].double(), torch.cat(ranked)], 1))
        parents, tokens = table[:, 0].astype(np.int64).T
        # A parent is a row of one step, and the steps' slots are laid end to end.
        offsets = np.array([0, *itertools.accumulate(map(len, parent_slots[:-1]))])
        parents = np.concatenate(parent_slots)[parents + offsets.repeat(list(map(len, slots)))]
        # A later rollout may have taken over the slots of a dead one. Its rows come later, and so prevail.
        self._rolled.fill(np.concatenate(slots), parents, tokens, as_candidates(table[:, 1:]))

    def has_rolled(self, trees: DraftTrees, starts: Ints) -> Flags:
        """Whether a rollout has been launched for each of these branches, and not yet taken."""
        return self._rolled.has(trees.nodes.slot[starts])

    def take(self, trees: DraftTrees, starts: Ints) -> Beams:
        """Hands over what rollouts have run for these branches. They must have been read."""
        return self._rolled.take(trees.nodes.slot[starts])

    def _download(self, table: Tensor) -> Doubles:
        """Here the host waits for the device."""
        return transfers.download(table)

    @abstractmethod
    def _run_starts(self, trees: DraftTrees, starts: Ints) -> Iterator[tuple[Ints, Logits]]:
        """Gives slots to the nodes that have room, and runs them. Yields each pass's nodes and their logits."""

    @abstractmethod
    def _run_beam_rows(self, trees: DraftTrees, rows: BeamRows) -> Logits: ...

    @abstractmethod
    def _steps_that_fit(self, trees: DraftTrees, starts: Ints, steps: int) -> int:
        """How many of that many steps after these nodes stay within the model's positions."""

    @abstractmethod
    def _reserve_slots(self, trees: DraftTrees, count: int) -> Ints:
        """Returns up to `count` free slots, which `_rolled` must cover."""

    def _beam_slots(self, trees: DraftTrees, starts: Ints, steps: int, beam_width: int) -> Ints:
        """[steps, starts * beam_width]. Where room is short, a rollout gets narrower before it gets shorter."""
        steps = self._steps_that_fit(trees, starts, steps)
        beam_width = min(beam_width, self._max_rows // len(starts))
        free = self._reserve_slots(trees, steps * len(starts) * beam_width)
        beam_width = max(1, len(free) // max(1, steps * len(starts)))
        rows = len(starts) * beam_width
        steps = len(free) // rows
        return free[: steps * rows].reshape(steps, rows)

    def _run_beams(self, trees: DraftTrees, starts: Ints, slots: Ints) -> None:
        beam_width = slots.shape[1] // len(starts)
        above = starts.repeat(beam_width)  # the start of each row's branch
        metadata = trees.sampling_metadata(above)
        with self._backend.working():
            beam = Beam(len(starts), beam_width, self._backend.device)
            paths_above = transfers.upload(metadata.paths, self._backend.device)
        for level in range(1, len(slots) + 1):
            before = self._unread[-1]
            with self._backend.working():
                edges = beam.advance(before.ranked)
                chosen = ChosenOnDevice(beam.tokens[:, -1] % self._embedded_tokens, beam.ancestors)
                paths = torch.cat([paths_above, beam.tokens], 1)
            logits = self._run_beam_rows(trees, BeamRows(above, slots[:level], before.slots, edges[:, 0], chosen))
            depths = metadata.depths + level
            below = BeamMetadata(
                metadata.samplers, metadata.seq_indices, depths, above, metadata.parents, metadata.tokens, paths
            )
            ranked = self._rank(logits, below)
            self._rolled.claim(slots[level - 1], trees.nodes.slot[above], level)
            self._unread.append(Step(slots[level - 1], before.slots, edges, ranked))

    def _rank(self, logits: Logits, metadata: SamplingMetadata) -> Tensor:
        return self._backend.choose_and_rank(
            logits, process_logits(self._backend, logits, metadata), self._num_candidates
        )


class RolloutDrafter(Rollouts, ModelDrafter[Runner]):
    """Rollouts of a draft model, in the slots of its scratch table."""

    _beam_batches: list[Batch]  # for each step of the beam that is being launched

    def __init__(self, runner: Runner, vocab: int, max_rows: int, num_candidates: int) -> None:
        ModelDrafter.__init__(self, runner, SharedNoise(), vocab, max_rows)
        Rollouts.__init__(self, runner, max_rows, num_candidates)

    def _run_starts(self, trees: DraftTrees, starts: Ints) -> Iterator[tuple[Ints, Logits]]:
        batch, reads, running = self._prepare_pass(trees, starts)
        yield from self._passes(trees, batch, running)
        self._commit_reads(reads)

    def _run_beams(self, trees: DraftTrees, starts: Ints, slots: Ints) -> None:
        """The host lays each row out as if it went straight on, and the device corrects that."""
        above = starts.repeat(slots.shape[1] // len(starts))
        straight = np.concatenate([slots[::-1].T, trees.nodes.slot[trees.lineage(above)]], 1)
        branches = self._branch_rows(trees, above, straight, np.arange(len(above)))
        last = self._batch_of([]).with_branches(branches._replace(depths=branches.depths + len(slots)))
        self._beam_batches = [_ancestors_of(last, steps) for steps in reversed(range(len(slots)))]
        super()._run_beams(trees, starts, slots)

    def _run_beam_rows(self, trees: DraftTrees, rows: BeamRows) -> Logits:
        return self._logits(self._beam_batch(trees, rows), rows.slots[-1])

    def _beam_batch(self, trees: DraftTrees, rows: BeamRows) -> Batch:
        return self._beam_batches[len(rows.slots) - 1]._replace(chosen=rows.chosen)

    def _steps_that_fit(self, trees: DraftTrees, starts: Ints, steps: int) -> int:
        lengths = np.array([self._length(sequence) for sequence in trees.sequences])
        last_position = int((lengths[trees.nodes.seq_index[starts]] + trees.nodes.depth[starts]).max())
        return max(0, min(steps, self._runner.max_positions - 1 - last_position))

    def _sweep_slots(self, trees: DraftTrees) -> Ints:
        return np.concatenate([trees.nodes.slot, self._rolled.keep_branches(trees.nodes.slot)])

    def _reserve_slots(self, trees: DraftTrees, count: int) -> Ints:
        free = ModelDrafter._reserve_slots(self, trees, count)
        self._rolled.cover(self._scratch.capacity)
        return free


def _ancestors_of(branches: Batch, steps: int) -> Batch:
    """For a batch of branch rows alone: the rows that lie that many steps above them."""
    rows = branches.rows.copy()
    slots = branches.slots.reshape(len(rows), -1)
    slots = slots[:, : slots.shape[1] - steps]
    rows[:, POSITION] -= steps
    rows[:, SLOT] = slots[:, -1]
    rows[:, PRIVATE_AT] -= steps * np.arange(len(rows))
    return branches._replace(rows=rows, slots=slots.ravel())
