"""Drafts with DFlash: one pass gives logits for every position of a branch, and each step only picks from them.

A block starts at the first token that has no state in the context. In turns that is the bonus token. Drafting
ahead, it is the root of the proposal that is being verified, and the outcome's tokens replace the first masks.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from saguaro.arrays import Floats, Ints
from saguaro.drafters.heads.head import HeadDrafter
from saguaro.drafters.paged import PagedDrafter, Read, draw_candidates, merge_candidates
from saguaro.kv.batch import Batch, MaskedBlock
from saguaro.ops.backend import SamplingBackend
from saguaro.runtime.heads import BlockRunner
from saguaro.sampling.coupling import Candidates, Coupling
from saguaro.speculation.drafter import Adoption
from saguaro.speculation.trees import DraftSequence, DraftTrees


class DraftedBlock(NamedTuple):
    """What a block's pass gave, with a row for each level of its branch."""

    tokens: Ints  # the best
    logits: Floats
    vectors: Floats | None  # for DFlash 2's selector
    is_late: bool  # the context lacked some of the tokens before the branch


@dataclass
class DraftedBlocks:
    """A sequence's blocks, by the tokens from the first `verified` up to the start of their branch."""

    verified: int
    by_outcome: dict[tuple[int, ...], DraftedBlock] = field(default_factory=dict)


class Start(NamedTuple):
    sequence: DraftSequence
    outcome: tuple[int, ...]


class BlockDrafter(HeadDrafter, PagedDrafter[BlockRunner]):
    def __init__(
        self,
        runner: BlockRunner,
        coupling: Coupling,
        vocab: int,
        max_rows: int,
        sampling: SamplingBackend | None = None,
    ) -> None:
        """`sampling` picks the tokens from a block. By default the runner's back end does."""
        HeadDrafter.__init__(self, runner)
        PagedDrafter.__init__(self, runner, coupling, vocab, max_rows)
        self._sampling = sampling or runner.backend
        self.levels_per_pass = runner.head.block_size
        self._blocks: dict[DraftSequence, DraftedBlocks] = {}

    def open(self, sequence: DraftSequence) -> None:
        super().open(sequence)
        self._blocks[sequence] = DraftedBlocks(len(sequence.tokens))

    def close(self, trees: DraftTrees, sequence: DraftSequence) -> None:
        super().close(trees, sequence)
        del self._blocks[sequence]

    def candidates_after(self, trees: DraftTrees, nodes: Ints, proposing: bool) -> Candidates:
        branches = trees.nodes.branch[nodes].tolist()
        starts = {
            branch: Start(trees.sequences[trees.nodes.seq_index[branch]], tuple(trees.path(branch)))
            for branch in dict.fromkeys(branches)
        }
        self._draft([start for start in starts.values() if self._drafted(start) is None])
        rows = []
        has_row = np.zeros(len(nodes), np.bool_)
        for index, (branch, level) in enumerate(zip(branches, trees.nodes.level[nodes].tolist(), strict=True)):
            drafted = self._drafted(starts[branch])
            if drafted is not None and level < len(drafted.tokens):
                rows.append((drafted, level))
                has_row[index] = True
        parts = [self._pick(trees, nodes[has_row], rows, proposing)] if rows else []
        return merge_candidates(parts, has_row, trees.num_candidates)

    def adopt(self, trees: DraftTrees, adoptions: Sequence[Adoption]) -> None:
        for seq_index, _ in adoptions:
            sequence = trees.sequences[seq_index]
            before = self._blocks[sequence]
            now = DraftedBlocks(len(sequence.tokens))
            adopted = before.by_outcome.get(tuple(sequence.tokens[before.verified :]))
            if adopted is not None and not adopted.is_late:
                now.by_outcome[()] = adopted
            self._late_choices.adopt(trees, seq_index, is_late=not now.by_outcome)
            self._blocks[sequence] = now
            self._publish(sequence)

    def _first_wanted(self, sequence: DraftSequence) -> int:
        return self._tables[sequence].length

    def _has_verified_states(self, sequence: DraftSequence) -> bool:
        return self._states(sequence).end >= len(sequence.tokens) - 1

    def _readable(self, sequence: DraftSequence) -> int:
        return self._states(sequence).end

    def _read_of(self, sequence: DraftSequence, tokens: int) -> Read:
        """The context needs no tokens, and may get ahead of those that the sequence has adopted."""
        return sequence, self._tables[sequence].span([0] * tokens, 0)

    def _batch_of(self, reads: list[Read]) -> Batch:
        aux_states = self._aux_states((sequence, span.start, span.settled) for sequence, span in reads)
        return super()._batch_of(reads)._replace(states=aux_states)

    def _publish(self, sequence: DraftSequence) -> None:
        length = self._tables[sequence].length
        self._states(sequence).drop_before(length)
        if length <= len(sequence.tokens):
            super()._publish(sequence)

    def _drafted(self, start: Start) -> DraftedBlock | None:
        return self._blocks[start.sequence].by_outcome.get(start.outcome)

    def _draft(self, starts: list[Start]) -> None:
        """Runs a block for each of these branches that has room for one."""
        if not starts:
            return
        size = self._runner.head.block_size
        self._read_context(list(dict.fromkeys(start.sequence for start in starts)))
        pairs = [(start, self._known_tokens(start)) for start in starts]
        # A long outcome would leave few masks. If it comes true, it is better to wait for a whole block.
        due = [(start, known) for start, known in pairs if 0 < len(known) <= size // 2]
        each_pass = min(max(self._max_rows, size), self._scratch.reach, self._runner.pool.scratch_tokens) // size
        if not each_pass:
            return
        self._scratch.reserve(min(each_pass, len(due)) * size)
        for first in range(0, len(due), each_pass):
            self._run(due[first : first + each_pass])
        self._scratch.release()

    def _read_context(self, sequences: list[DraftSequence]) -> None:
        reads: list[Read] = []
        for sequence in sequences:
            backlog = self.backlog(sequence)
            if backlog + sum(len(span.tokens) for _, span in reads) > self._max_rows:
                self.catch_up(sequence, backlog)
            elif backlog and self._reserve_readable(sequence):
                reads.append(self._read_of(sequence, backlog))
        if reads:
            self._runner.run(self._batch_of(reads))
            self._commit_reads(reads)

    def _known_tokens(self, start: Start) -> list[int]:
        """From the end of the context up to the start of the branch."""
        tokens, length = start.sequence.tokens, self._tables[start.sequence].length
        return [*tokens[length:], *start.outcome[max(0, length - len(tokens)) :]]

    def _run(self, due: list[tuple[Start, list[int]]]) -> None:
        size, mask = self._runner.head.block_size, self._runner.head.mask_token
        blocks = []
        for index, (start, known) in enumerate(due):
            table = self._tables[start.sequence]
            masks = size - len(known)
            slots = [self._scratch.slot(index * size + offset) for offset in range(size)]
            blocks.append(MaskedBlock(known + [mask] * masks, table.length, table.pages, slots, masks))
        ranking, vectors = self._runner.draft(blocks)
        first = 0
        for (start, known), block in zip(due, blocks, strict=True):
            own = slice(first, first + block.outputs)
            own_vectors = None if vectors is None else vectors[own]
            drafted = DraftedBlock(ranking.tokens[own], ranking.scores[own], own_vectors, is_late=len(known) > 1)
            self._blocks[start.sequence].by_outcome[start.outcome] = drafted
            first = own.stop

    def _pick(
        self, trees: DraftTrees, nodes: Ints, rows: list[tuple[DraftedBlock, int]], proposing: bool
    ) -> Candidates:
        tokens = np.stack([drafted.tokens[level] for drafted, level in rows])
        logits = np.stack([drafted.logits[level] for drafted, level in rows])
        if vectors := [drafted.vectors[level] for drafted, level in rows if drafted.vectors is not None]:
            logits += self._runner.selection_terms(trees.nodes.token[nodes], tokens, np.stack(vectors))
        spread = self._sampling.spread(logits, tokens, self._vocab)
        return draw_candidates(self._coupling, self._sampling, spread, trees, nodes, proposing)
