"""The base of the drafters that run a model: a page table of each sequence's verified text, and the draw of candidates.

To *read* verified tokens is to run them through the draft, so that their KV is in the table. Those that are still
unread are the sequence's *backlog*. `catch_up` reads a long backlog, such as a prompt, in passes of its own. A short
one runs in the same pass as the next draft step.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Generic, TypeVar

import numpy as np

from saguaro.arrays import Flags, Ints, stacked
from saguaro.drafters.shortlist import Shortlist
from saguaro.kv.batch import Batch, Span
from saguaro.kv.pages import PageTable
from saguaro.ops.backend import Logits, SamplingBackend
from saguaro.runtime.runner import Runner
from saguaro.sampling.coupling import Candidates, Coupling, Proposing
from saguaro.speculation.drafter import NodeDrafter
from saguaro.speculation.trees import DraftSequence, DraftTrees

AnyRunner = TypeVar("AnyRunner", bound=Runner)
# Verified tokens that run in their own places in a sequence's table.
Read = tuple[DraftSequence, Span]
_WHOLE: tuple[list[int], int] = ([], 0)


class PagedDrafter(NodeDrafter, ABC, Generic[AnyRunner]):
    max_children = sys.maxsize

    def __init__(self, runner: AnyRunner, coupling: Coupling, vocab: int, max_rows: int) -> None:
        self._runner = runner
        self._coupling = coupling
        self._vocab = vocab  # the target's; ids past it are padding, and never proposed
        self._max_rows = max_rows  # in a pass
        # Whatever is not verified lies at positions of this table.
        self._scratch = PageTable(runner.pool)
        self._tables: dict[DraftSequence, PageTable] = {}
        # For each prompt of which its model does not read all: what it reads, and how many tokens that leaves out.
        self._abridged: dict[DraftSequence, tuple[list[int], int]] = {}
        self._shortlists: dict[DraftSequence, Shortlist] = {}

    def open(self, sequence: DraftSequence) -> None:
        read = self._prompt_to_read(sequence)
        if len(read) < len(sequence.tokens):
            self._abridged[sequence] = (read, len(sequence.tokens) - len(read))
        self._shortlists[sequence] = Shortlist(self._runner.vocab)
        self._tables[sequence] = self._runner.pool.table(sequence.salt)
        self._tables[sequence].share_prefix(self._prefix_key(sequence))

    def close(self, trees: DraftTrees, sequence: DraftSequence) -> None:
        self._tables.pop(sequence).release()
        self._abridged.pop(sequence, None)
        del self._shortlists[sequence]

    def held_pages(self) -> int:
        return self._runner.pool.pages - self._runner.pool.free_pages

    def backlog(self, sequence: DraftSequence) -> int:
        return max(0, self._readable(sequence) - self._tables[sequence].length)

    def catch_up(self, sequence: DraftSequence, tokens: int) -> bool:
        if not self._reserve_readable(sequence):
            return False
        for done in range(0, tokens, self._max_rows):
            reads = [self._read_of(sequence, min(self._max_rows, tokens - done))]
            self._runner.run(self._batch_of(reads))
            self._commit_reads(reads)
        return True

    def _prompt_to_read(self, sequence: DraftSequence) -> list[int]:
        """Of a sequence that has just been opened. A model that reads text gets the text around any images."""
        bounds = [0, *(bound for image in sequence.images for bound in image), len(sequence.tokens)]
        texts = zip(bounds[::2], bounds[1::2], strict=True)
        return [token for start, stop in texts for token in sequence.tokens[start:stop]]

    def _text(self, sequence: DraftSequence) -> list[int]:
        """The verified tokens, as its model reads them."""
        read, skipped = self._abridged.get(sequence, _WHOLE)
        return read + sequence.tokens[len(read) + skipped :] if skipped else sequence.tokens

    def _length(self, sequence: DraftSequence) -> int:
        """That of the verified tokens, without those that it skips."""
        return len(sequence.tokens) - self._abridged.get(sequence, _WHOLE)[1]

    @abstractmethod
    def _readable(self, sequence: DraftSequence) -> int:
        """How many of those can be in the page table by now."""

    def _prefix_key(self, sequence: DraftSequence) -> list[int]:
        """A number for each position, such that texts with equal numbers have equal pages."""
        return self._text(sequence)

    def _reserve_readable(self, sequence: DraftSequence) -> bool:
        """Grows the sequence's table to hold all that can be read. Says whether the pool and the context had room."""
        length = self._readable(sequence)
        return length + 1 < self._runner.max_positions and self._tables[sequence].reserve(length)

    def _prepare_reads(self, trees: DraftTrees, nodes: Ints) -> tuple[list[Read], Flags]:
        """Returns the backlogs to run in one pass with these nodes, and which nodes' sequences have room.

        A backlog that would not fit into that pass is read here and now.
        """
        seq_indices = trees.nodes.seq_index[nodes]
        reads: list[Read] = []
        has_room = np.ones(len(nodes), np.bool_)
        for seq_index in set(seq_indices.tolist()):
            sequence = trees.sequences[seq_index]
            backlog = self.backlog(sequence)
            if not self._reserve_readable(sequence):
                has_room &= seq_indices != seq_index
            elif backlog + sum(len(span.tokens) for _, span in reads) > self._max_rows:
                self.catch_up(sequence, backlog)
            elif backlog:
                reads.append(self._read_of(sequence, backlog))
        return reads, has_room

    def _read_of(self, sequence: DraftSequence, tokens: int) -> Read:
        table = self._tables[sequence]
        return sequence, table.span(self._text(sequence)[table.length : table.length + tokens], 0)

    def _batch_of(self, reads: list[Read]) -> Batch:
        return Batch.of([span for _, span in reads], self._runner.pool.page_size)._replace(shortlist=self._shortlist())

    def _shortlist(self) -> Flags | None:
        """Only for a sequence on its own. A batch shares the cost of the whole matrix, and its lists would fill it."""
        if len(self._shortlists) != 1:
            return None
        [(sequence, shortlist)] = self._shortlists.items()
        # A grammar may allow only rare tokens.
        return None if sequence.sampler.parsed is not None else shortlist.follow(self._text(sequence))

    def _commit_reads(self, reads: list[Read]) -> None:
        if not reads:
            return
        tables = [(self._tables[sequence], range(span.start, span.settled)) for sequence, span in reads]
        self._runner.commit((table, list(map(table.slot, positions))) for table, positions in tables)
        for sequence, _ in reads:
            self._publish(sequence)

    def _publish(self, sequence: DraftSequence) -> None:
        """Offers the sequence's full pages to the prefix cache. Call it when the table has grown."""
        self._tables[sequence].publish(self._prefix_key(sequence))


def draw_candidates(
    coupling: Coupling, backend: SamplingBackend, logits: Logits, trees: DraftTrees, nodes: Ints, proposing: bool
) -> Candidates:
    """Draws the candidates after each node, from its row of logits over the target's vocabulary."""
    settled = None
    if proposing:
        settled = Proposing(trees.nodes.level[nodes], [sequence.fan_outs for sequence in trees.sequences])
    return coupling.draft(backend, logits, trees.sampling_metadata(nodes), trees.num_candidates, settled)


def merge_candidates(parts: Iterable[Candidates], has_candidates: Flags, num_candidates: int) -> Candidates:
    """Puts the parts' rows, in order, into those that `has_candidates` marks. The others stay empty."""
    parts = list(parts)
    found = parts[0] if len(parts) == 1 else stacked(Candidates.none(0, num_candidates), *parts)
    if has_candidates.all():
        return found
    candidates = Candidates.none(len(has_candidates), num_candidates)
    candidates.tokens[has_candidates] = found.tokens
    candidates.scores[has_candidates] = found.scores
    candidates.q[has_candidates] = found.q
    return candidates
