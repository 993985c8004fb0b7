"""Drafts with a small model.

The KV of a sequence's verified tokens lies in its page table. Each drafted node that has run has a *slot* of its
own, which is a position in the *scratch* table that all sequences share. A node's row attends to its sequence's table
and to its ancestors' slots, so all branches run in one pass and no prefix is copied. When nodes are accepted, `adopt`
moves their KV into the page table. A slot is free as soon as no node names it.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from saguaro.arrays import Ints
from saguaro.drafters.paged import AnyRunner, PagedDrafter, Read, draw_candidates, merge_candidates
from saguaro.kv.batch import Batch, BranchRows
from saguaro.ops.backend import Logits
from saguaro.sampling.coupling import Candidates
from saguaro.speculation.drafter import Adoption
from saguaro.speculation.trees import DraftSequence, DraftTrees


class ModelDrafter(PagedDrafter[AnyRunner]):
    def close(self, trees: DraftTrees, sequence: DraftSequence) -> None:
        super().close(trees, sequence)
        self._shrink_scratch(trees)

    def adopt(self, trees: DraftTrees, adoptions: Sequence[Adoption]) -> None:
        """Commits as much of each accepted path as has run. The proposal keeps its slots, so a hit repeats no work."""
        paths = []
        for seq_index, slots in adoptions:
            table = self._tables[trees.sequences[seq_index]]
            ran = slots[: slots.index(-1)] if -1 in slots else slots
            if table.reserve(table.length + len(ran)):
                paths.append((table, [self._scratch.slot(slot) for slot in ran]))
            else:
                # Without room for the accepted tokens, the nodes that attended to them have to run again too.
                trees.nodes.slot[trees.nodes.seq_index == seq_index] = -1
        self._runner.commit(paths)
        for seq_index, _ in adoptions:
            self._publish(trees.sequences[seq_index])
        self._shrink_scratch(trees)

    def candidates_after(self, trees: DraftTrees, nodes: Ints, proposing: bool) -> Candidates:
        batch, reads, running = self._prepare_pass(trees, nodes)
        parts = list(self._run(trees, batch, running, proposing))
        self._commit_reads(reads)
        # The nodes that found no room get no candidates.
        has_run = np.ones(len(nodes), np.bool_) if len(running) == len(nodes) else np.isin(nodes, running)
        return merge_candidates(parts, has_run, trees.num_candidates)

    def _prepare_pass(self, trees: DraftTrees, nodes: Ints) -> tuple[Batch, list[Read], Ints]:
        """Finds pages and slots for these nodes.

        Returns the batch, the verified tokens that run in it before the nodes, and the nodes that found room.
        """
        reads, fits = self._prepare_reads(trees, nodes)
        lengths = np.array([self._length(sequence) for sequence in trees.sequences])
        fits &= lengths[trees.nodes.seq_index[nodes]] + trees.nodes.depth[nodes] < self._runner.max_positions
        batch = self._batch_of(reads)
        rows, is_wanted = self._assign_slots(trees, nodes[fits])
        if len(rows):
            batch = self._with_nodes(batch, trees, rows, is_wanted.nonzero()[0])
        return batch, reads, rows[is_wanted]

    def _readable(self, sequence: DraftSequence) -> int:
        """The last verified token is the root of the tree, and runs as a node."""
        return self._length(sequence) - 1

    def _run(self, trees: DraftTrees, batch: Batch, nodes: Ints, proposing: bool) -> Iterator[Candidates]:
        for own, logits in self._passes(trees, batch, nodes):
            yield draw_candidates(self._coupling, self._runner.backend, logits, trees, own, proposing)

    def _passes(self, trees: DraftTrees, batch: Batch, nodes: Ints) -> Iterator[tuple[Ints, Logits]]:
        """Runs the batch, whose output rows are these nodes. Yields the nodes of each pass, and their logits."""
        done = 0
        for part in batch.split(self._max_rows):
            own = nodes[done : done + len(part.outputs)]
            done += len(own)
            logits = self._logits(part, trees.nodes.slot[own])
            if len(own):
                yield own, logits

    def _logits(self, batch: Batch, slots: Ints) -> Logits:
        """Runs one pass, whose output rows are the nodes in these slots."""
        return self._runner.run(batch)[:, : self._vocab]

    def _assign_slots(self, trees: DraftTrees, wanted: Ints) -> tuple[Ints, np.ndarray]:
        """Gives a slot to each node that has to run. Returns those that have one, and which of them were wanted.

        The others are ancestors that have not run, as when the fast backup drafted them.
        """
        nodes = trees.nodes
        rows = wanted
        is_wanted = np.ones(len(rows), np.bool_)
        lacks_parent = (nodes.slot[nodes.parent[wanted]] < 0) & (nodes.depth[wanted] > 0)
        if lacks_parent.any():
            is_among, is_ancestor = np.zeros((2, len(trees)), np.bool_)
            is_among[wanted] = True
            is_ancestor[trees.lineage(wanted)] = True
            rows = (is_among | (is_ancestor & (nodes.slot < 0))).nonzero()[0]
            rows = rows[nodes.seq_index[rows].argsort(kind="stable")]
            is_wanted = is_among[rows]
        lacking = rows[nodes.slot[rows] < 0]
        # Parents come first, so if the slots run out, no node gets one before its ancestors.
        free = self._reserve_slots(trees, len(lacking))
        nodes.slot[lacking[: len(free)]] = free
        has_slot = nodes.slot[rows] >= 0
        return rows[has_slot], is_wanted[has_slot]

    def _sweep_slots(self, trees: DraftTrees) -> Ints:
        """Returns the slots in use, with any number of -1. A subclass that holds more first drops its dead ones."""
        return trees.nodes.slot

    def _reserve_slots(self, trees: DraftTrees, count: int) -> Ints:
        """Returns up to `count` free slots, and grows the scratch table to hold them."""
        is_free = np.ones(self._scratch.capacity + count + 1, np.bool_)
        is_free[self._sweep_slots(trees)] = False  # -1 marks the last entry, which is spare
        max_slots = min(self._scratch.reach, self._runner.pool.scratch_tokens)
        free = is_free[:max_slots].nonzero()[0][:count]
        if len(free):
            self._scratch.reserve(int(free[-1]) + 1)
        return free

    def _shrink_scratch(self, trees: DraftTrees) -> None:
        self._scratch.shrink(int(self._sweep_slots(trees).max(initial=-1)) + 1)

    def _with_nodes(self, batch: Batch, trees: DraftTrees, rows: Ints, outputs: Ints) -> Batch:
        slots = trees.nodes.slot[trees.lineage(rows)]
        return batch.with_branches(self._branch_rows(trees, rows, slots, outputs))

    def _branch_rows(self, trees: DraftTrees, rows: Ints, slots: Ints, outputs: Ints) -> BranchRows:
        """`slots` has each row's position in the scratch table, then its parent's, and so on."""
        size = self._runner.pool.page_size
        pool_slots = (np.array(self._scratch.pages)[:, None] * size + np.arange(size)).ravel()  # by scratch position
        tables = [self._tables[sequence] for sequence in trees.sequences]
        seq_indices = trees.nodes.seq_index[rows]
        root_positions = np.array([self._length(sequence) - 1 for sequence in trees.sequences])
        return BranchRows(
            tables=[table.pages for table in tables],
            states=np.array([table.state for table in tables]),
            seq_indices=seq_indices,
            tokens=trees.nodes.token[rows],
            shared=root_positions[seq_indices],
            depths=trees.nodes.depth[rows],
            slots=pool_slots[slots],
            outputs=outputs,
        )
