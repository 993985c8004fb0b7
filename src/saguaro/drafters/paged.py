"""The base of the drafters that run a model: a page table of each sequence's verified text, and the draw of a guess.

To *read* verified tokens is to run them through the draft, so that their KV is in the table. Those that are still
unread are the sequence's *backlog*. `catch_up` reads a long backlog, such as a prompt, in passes of its own. A short
one runs in the same pass as the next draft step.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Generic, TypeVar

import numpy as np

from saguaro.arrays import Flags, Ints, stacked
from saguaro.drafters.drafter import NodeDrafter
from saguaro.drafters.forest import DraftSequence, Forest
from saguaro.kv.batch import Batch, Span
from saguaro.kv.table import PageTable
from saguaro.ops.backend import Backend, Logits
from saguaro.runtime.runner import Runner
from saguaro.sampling.coupling import Coupling, Guesses, Proposing

AnyRunner = TypeVar("AnyRunner", bound=Runner)
# Verified tokens that run in their own places in a sequence's table.
Read = tuple[DraftSequence, Span]


class PagedDrafter(NodeDrafter, ABC, Generic[AnyRunner]):
    has_rivals = True

    def __init__(self, runner: AnyRunner, coupling: Coupling, vocab: int, most_rows: int) -> None:
        self._runner = runner
        self._coupling = coupling
        self._vocab = vocab  # the target's; ids past it are padding, and never proposed
        self._most_rows = most_rows  # in a pass
        # Whatever is not verified lies at positions of this table.
        self._scratch = PageTable(runner.pool)

    def open(self, sequence: DraftSequence) -> None:
        sequence.table = self._runner.pool.table(sequence.salt)
        sequence.table.share_prefix(self._prefix_key(sequence))

    def close(self, forest: Forest, sequence: DraftSequence) -> None:
        table_of(sequence).release()

    def held_pages(self) -> int:
        return self._runner.pool.pages - self._runner.pool.free_pages

    def backlog(self, sequence: DraftSequence) -> int:
        return max(0, self._readable(sequence) - table_of(sequence).length)

    def catch_up(self, sequence: DraftSequence, tokens: int) -> bool:
        if not self._reserve_readable(sequence):
            return False
        for done in range(0, tokens, self._most_rows):
            reads = [self._read_of(sequence, min(self._most_rows, tokens - done))]
            self._runner.run(self._batch_of(reads))
            self._commit_reads(reads)
        return True

    @abstractmethod
    def _text(self, sequence: DraftSequence) -> list[int]:
        """The verified tokens, as its model reads them."""

    @abstractmethod
    def _readable(self, sequence: DraftSequence) -> int:
        """How many of those can be in the page table by now."""

    def _prefix_key(self, sequence: DraftSequence) -> list[int]:
        """A number for each position, such that texts with equal numbers have equal pages."""
        return self._text(sequence)

    def _reserve_readable(self, sequence: DraftSequence) -> bool:
        """Grows the sequence's table to hold all that can be read. Says whether the pool and the context had room."""
        length = self._readable(sequence)
        return length + 1 < self._runner.max_positions and table_of(sequence).reserve(length)

    def _prepare_reads(self, forest: Forest, nodes: Ints) -> tuple[list[Read], Flags]:
        """Returns the backlogs to run in one pass with these nodes, and which nodes' sequences have room.

        A backlog that would not fit into that pass is read here and now.
        """
        owners = forest.nodes.owner[nodes]
        reads: list[Read] = []
        has_room = np.ones(len(nodes), np.bool_)
        for owner in set(owners.tolist()):
            sequence = forest.sequences[owner]
            backlog = self.backlog(sequence)
            if not self._reserve_readable(sequence):
                has_room &= owners != owner
            elif backlog + sum(len(span.tokens) for _, span in reads) > self._most_rows:
                self.catch_up(sequence, backlog)
            elif backlog:
                reads.append(self._read_of(sequence, backlog))
        return reads, has_room

    def _read_of(self, sequence: DraftSequence, tokens: int) -> Read:
        table = table_of(sequence)
        return sequence, table.span(self._text(sequence)[table.length : table.length + tokens], 0)

    def _batch_of(self, reads: list[Read]) -> Batch:
        return Batch.of([span for _, span in reads], self._runner.pool.page_size)

    def _commit_reads(self, reads: list[Read]) -> None:
        if not reads:
            return
        tables = [(table_of(sequence), range(span.start, span.settled)) for sequence, span in reads]
        self._runner.commit((table, list(map(table.slot, positions))) for table, positions in tables)
        for sequence, _ in reads:
            self._publish(sequence)

    def _publish(self, sequence: DraftSequence) -> None:
        """Offers the sequence's full pages to the prefix cache. Call it when the table has grown."""
        table_of(sequence).publish(self._prefix_key(sequence))


def table_of(sequence: DraftSequence) -> PageTable:
    assert sequence.table is not None
    return sequence.table


def draw_guesses(
    coupling: Coupling, backend: Backend, logits: Logits, forest: Forest, nodes: Ints, proposing: bool
) -> Guesses:
    """Draws the guess after each node, from its row of logits over the target's vocabulary."""
    settled = None
    if proposing:
        settled = Proposing(forest.nodes.level[nodes], [sequence.fan_outs for sequence in forest.sequences])
    return coupling.guess(backend, logits, forest.sampling_metadata(nodes), forest.candidates, settled)


def merge_guesses(parts: Iterable[Guesses], has_guess: Flags, candidates: int) -> Guesses:
    """Puts the parts' guesses, in order, into the rows that `has_guess` marks. The other rows get no guess."""
    parts = list(parts)
    found = parts[0] if len(parts) == 1 else stacked(Guesses.none(0, candidates), *parts)
    if has_guess.all():
        return found
    guesses = Guesses.none(len(has_guess), candidates)
    guesses.tokens[has_guess] = found.tokens
    guesses.scores[has_guess] = found.scores
    guesses.q[has_guess] = found.q
    return guesses
