"""Drafts with a small model. A sequence's verified tokens live in its page table, and each node in a private slot."""

from collections.abc import Iterator, Sequence

import numpy as np

from saguaro.arrays import Ints
from saguaro.drafters.drafter import Adoption
from saguaro.drafters.forest import DraftSequence, Forest
from saguaro.drafters.paged import AnyRunner, PagedDrafter, Read, draw_guesses, merge_guesses, table_of
from saguaro.kv.batch import Batch, BranchRows
from saguaro.ops.backend import Logits
from saguaro.sampling.coupling import Guesses


class ModelDrafter(PagedDrafter[AnyRunner]):
    """A node's slot is a position in the scratch table. Those that no node names are free."""

    def close(self, forest: Forest, sequence: DraftSequence) -> None:
        super().close(forest, sequence)
        self._shrink_scratch(forest)

    def adopt(self, forest: Forest, adoptions: Sequence[Adoption]) -> None:
        """Commits as much of each accepted path as has run. The proposal keeps its slots, so a hit repeats no work."""
        paths = []
        for owner, slots in adoptions:
            table = table_of(forest.sequences[owner])
            ran = slots[: slots.index(-1)] if -1 in slots else slots
            if table.reserve(table.length + len(ran)):
                paths.append((table, [self._scratch.slot(slot) for slot in ran]))
            else:
                forest.nodes.slot[forest.nodes.owner == owner] = -1
        self._runner.commit(paths)
        for owner, _ in adoptions:
            self._publish(forest.sequences[owner])
        self._shrink_scratch(forest)

    def guess(self, forest: Forest, nodes: Ints, proposing: bool) -> Guesses:
        batch, reads, running = self._prepare_pass(forest, nodes)
        parts = list(self._run(forest, batch, running, proposing))
        self._commit_reads(reads)
        # The nodes that found no room get no guess.
        has_run = np.ones(len(nodes), np.bool_) if len(running) == len(nodes) else np.isin(nodes, running)
        return merge_guesses(parts, has_run, forest.candidates)

    def _prepare_pass(self, forest: Forest, nodes: Ints) -> tuple[Batch, list[Read], Ints]:
        """The rows for these nodes, the verified tokens that run with them, and the nodes that found room."""
        reads, fits = self._prepare_reads(forest, nodes)
        lengths = np.array([sequence.abridged_length for sequence in forest.sequences])
        fits &= lengths[forest.nodes.owner[nodes]] + forest.nodes.depth[nodes] < self._runner.max_positions
        batch = self._batch_of(reads)
        rows, is_wanted = self._assign_slots(forest, nodes[fits])
        if len(rows):
            batch = self._with_nodes(batch, forest, rows, is_wanted.nonzero()[0])
        return batch, reads, rows[is_wanted]

    def _text(self, sequence: DraftSequence) -> list[int]:
        return sequence.abridged

    def _readable(self, sequence: DraftSequence) -> int:
        """The last verified token is the root of the tree, and runs as a node."""
        return sequence.abridged_length - 1

    def _run(self, forest: Forest, batch: Batch, nodes: Ints, proposing: bool) -> Iterator[Guesses]:
        done = 0
        for part in batch.split(self._most_rows):
            own = nodes[done : done + len(part.outputs)]
            done += len(own)
            logits = self._logits(part, forest.nodes.slot[own])
            if len(own):
                yield draw_guesses(self._coupling, self._runner.backend, logits, forest, own, proposing)

    def _logits(self, batch: Batch, slots: Ints) -> Logits:
        """Runs one pass, whose output rows are the nodes in these slots."""
        return self._runner.run(batch)[:, : self._vocab]

    def _assign_slots(self, forest: Forest, wanted: Ints) -> tuple[Ints, np.ndarray]:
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
        free = self._reserve_slots(forest, len(lacking))
        nodes.slot[lacking[: len(free)]] = free
        has_slot = nodes.slot[rows] >= 0
        return rows[has_slot], is_wanted[has_slot]

    def _sweep_slots(self, forest: Forest) -> Ints:
        return forest.nodes.slot

    def _reserve_slots(self, forest: Forest, count: int) -> Ints:
        is_free = np.ones(self._scratch.capacity + count + 1, np.bool_)
        is_free[self._sweep_slots(forest)] = False  # -1 marks the last entry, which is spare
        free = is_free[: min(self._scratch.reach, self._runner.pool.scratch_tokens)].nonzero()[0][:count]
        if len(free):
            self._scratch.reserve(int(free[-1]) + 1)
        return free

    def _shrink_scratch(self, forest: Forest) -> None:
        self._scratch.shrink(int(self._sweep_slots(forest).max(initial=-1)) + 1)

    def _with_nodes(self, batch: Batch, forest: Forest, rows: Ints, outputs: Ints) -> Batch:
        slots = forest.nodes.slot[forest.lineage(rows)]
        return batch.with_branches(self._branch_rows(forest, rows, slots, outputs))

    def _branch_rows(self, forest: Forest, rows: Ints, slots: Ints, outputs: Ints) -> BranchRows:
        """`slots` has each row's place in the scratch table, then its parent's, and so on."""
        nodes, size = forest.nodes, self._runner.pool.page_size
        scratch = (np.array(self._scratch.pages)[:, None] * size + np.arange(size)).ravel()
        owners, tables = nodes.owner[rows], [table_of(sequence) for sequence in forest.sequences]
        pages, states = [table.pages for table in tables], np.array([table.state for table in tables])
        shared = np.array([sequence.abridged_length - 1 for sequence in forest.sequences])[owners]
        return BranchRows(pages, states, owners, nodes.token[rows], shared, nodes.depth[rows], scratch[slots], outputs)
