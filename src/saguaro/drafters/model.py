"""Drafts with a small model. A sequence's verified tokens live in its page table, and each node in a private slot."""

from collections.abc import Sequence

import numpy as np

from saguaro.arrays import Ints, stacked
from saguaro.drafters.drafter import Adoption, NodeDrafter
from saguaro.drafters.forest import DraftSequence, Forest
from saguaro.kv.batch import Batch, BranchRows, Span
from saguaro.kv.table import PageTable
from saguaro.runtime.runner import Runner
from saguaro.sampling.coupling import Coupling, Guesses, Proposing


class ModelDrafter(NodeDrafter):
    has_rivals = True

    def __init__(self, runner: Runner, coupling: Coupling, vocab: int, most_rows: int) -> None:
        self._runner = runner
        self._coupling = coupling
        self._vocab = vocab  # the target's; ids past it are padding, and never proposed
        self._most_rows = most_rows  # in a pass
        # A node's slot is a position in this table. Those that no node names are free.
        self._scratch = PageTable(runner.pool)

    def open(self, sequence: DraftSequence) -> None:
        sequence.table = self._runner.pool.table()
        sequence.table.share_prefix(sequence.abridged)

    def close(self, forest: Forest, sequence: DraftSequence) -> None:
        _table(sequence).release()
        self._free_scratch(forest)

    def held_pages(self) -> int:
        return self._runner.pool.pages - self._runner.pool.free_pages

    def backlog(self, sequence: DraftSequence) -> int:
        """The last verified token is the root of the tree, and runs as a node."""
        return sequence.abridged_length - 1 - _table(sequence).length

    def catch_up(self, sequence: DraftSequence, tokens: int) -> bool:
        if not self._has_room(sequence):
            return False
        for done in range(0, tokens, self._most_rows):
            span = _backlog_span(sequence, min(self._most_rows, tokens - done))
            self._runner.forward([span])
            self._commit_read([(sequence, span)])
        return True

    def adopt(self, forest: Forest, adoptions: Sequence[Adoption]) -> None:
        """Commits as much of each accepted path as has run. The proposal keeps its slots, so a hit repeats no work."""
        paths = []
        for owner, slots in adoptions:
            table = _table(forest.sequences[owner])
            ran = slots[: slots.index(-1)] if -1 in slots else slots
            if table.reserve(table.length + len(ran)):
                paths.append((table, [self._scratch.slot(slot) for slot in ran]))
            else:
                forest.nodes.slot[forest.nodes.owner == owner] = -1
        self._runner.commit(paths)
        for owner, _ in adoptions:
            _table(forest.sequences[owner]).publish(forest.sequences[owner].abridged)
        self._free_scratch(forest)

    def guess(self, forest: Forest, nodes: Ints, proposing: bool) -> Guesses:
        owners = forest.nodes.owner[nodes]
        shared = np.array([sequence.abridged_length - 1 for sequence in forest.sequences])
        # Each sequence may lack a few verified tokens, which run in the same pass.
        reads: list[tuple[DraftSequence, Span]] = []
        fits = shared[owners] + forest.nodes.depth[nodes] + 1 < self._runner.max_positions
        for owner in set(owners.tolist()):
            sequence = forest.sequences[owner]
            backlog = self.backlog(sequence)
            if not self._has_room(sequence):
                fits &= owners != owner
            elif backlog + sum(len(span.tokens) for _, span in reads) > self._most_rows:
                self.catch_up(sequence, backlog)
            elif backlog:
                reads.append((sequence, _backlog_span(sequence, backlog)))
        batch = Batch.of([span for _, span in reads], self._runner.pool.page_size)
        rows, is_wanted = self._deal_slots(forest, nodes[fits])
        if len(rows):
            batch = batch.with_branches(self._branch_rows(forest, rows, is_wanted.nonzero()[0], shared))
        running = rows[is_wanted]
        found = self._run(forest, batch, running, proposing)
        if reads:
            self._commit_read(reads)
        if len(running) == len(nodes):
            return found
        # The nodes that found no room get no guess.
        guesses, has_run = Guesses.none(len(nodes), forest.candidates), np.isin(nodes, running)
        guesses.tokens[has_run] = found.tokens
        guesses.scores[has_run] = found.scores
        guesses.q[has_run] = found.q
        return guesses

    def _run(self, forest: Forest, batch: Batch, nodes: Ints, proposing: bool) -> Guesses:
        parts, done = [], 0
        for part in batch.split(self._most_rows):
            logits = self._runner.run(part)[:, : self._vocab]
            own, done = nodes[done : done + len(logits)], done + len(logits)
            if len(own):
                settled = Proposing(forest.nodes.level[own], [sequence.fan_outs for sequence in forest.sequences])
                backend, sites = self._runner.backend, forest.sites(own)
                parts.append(
                    self._coupling.guess(backend, logits, sites, forest.candidates, settled if proposing else None)
                )
        return parts[0] if len(parts) == 1 else stacked(Guesses.none(0, forest.candidates), *parts)

    def _deal_slots(self, forest: Forest, wanted: Ints) -> tuple[Ints, np.ndarray]:
        """The nodes to run, and which of them were wanted. The others are ancestors that another drafter made."""
        nodes, rows = forest.nodes, wanted
        is_wanted = np.ones(len(rows), np.bool_)
        if ((nodes.slot[nodes.parent[wanted]] < 0) & (nodes.depth[wanted] > 0)).any():
            is_among, is_ancestor = np.zeros((2, len(forest)), np.bool_)
            is_among[wanted] = is_ancestor[forest.lineage(wanted)] = True
            rows = (is_among | (is_ancestor & (nodes.slot < 0))).nonzero()[0]
            rows = rows[nodes.owner[rows].argsort(kind="stable")]
            is_wanted = is_among[rows]
        lacking = rows[nodes.slot[rows] < 0]
        # Parents come first, so if the slots run out, no node gets one before its ancestors.
        free = self._free_slots(forest, len(lacking))
        nodes.slot[lacking[: len(free)]] = free
        has_slot = nodes.slot[rows] >= 0
        return rows[has_slot], is_wanted[has_slot]

    def _free_slots(self, forest: Forest, count: int) -> Ints:
        is_free = np.ones(self._scratch.capacity + count + 1, np.bool_)
        is_free[forest.nodes.slot] = False  # -1 marks the last entry, which is spare
        free = is_free[: min(self._scratch.reach, self._runner.pool.scratch_tokens)].nonzero()[0][:count]
        if len(free):
            self._scratch.reserve(int(free[-1]) + 1)
        return free

    def _free_scratch(self, forest: Forest) -> None:
        self._scratch.shrink(int(forest.nodes.slot.max(initial=-1)) + 1)

    def _branch_rows(self, forest: Forest, rows: Ints, outputs: Ints, shared: Ints) -> BranchRows:
        nodes, size = forest.nodes, self._runner.pool.page_size
        scratch = (np.array(self._scratch.pages)[:, None] * size + np.arange(size)).ravel()
        owners, tables = nodes.owner[rows], [_table(sequence) for sequence in forest.sequences]
        pages, states = [table.pages for table in tables], np.array([table.state for table in tables])
        slots = scratch[nodes.slot[forest.lineage(rows)]]
        return BranchRows(pages, states, owners, nodes.token[rows], shared[owners], nodes.depth[rows], slots, outputs)

    def _has_room(self, sequence: DraftSequence) -> bool:
        length = sequence.abridged_length
        return length < self._runner.max_positions and _table(sequence).reserve(length - 1)

    def _commit_read(self, reads: list[tuple[DraftSequence, Span]]) -> None:
        """Verified tokens have run in their own places."""
        tables = [(_table(sequence), range(span.start, span.settled)) for sequence, span in reads]
        self._runner.commit((table, list(map(table.slot, positions))) for table, positions in tables)
        for sequence, _ in reads:
            _table(sequence).publish(sequence.abridged)


def _backlog_span(sequence: DraftSequence, tokens: int) -> Span:
    table = _table(sequence)
    return table.span(sequence.abridged[table.length : table.length + tokens], 0)


def _table(sequence: DraftSequence) -> PageTable:
    assert sequence.table is not None
    return sequence.table
