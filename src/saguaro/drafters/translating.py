"""Drafts with a small model that has another tokenizer than the target.

The draft trees stay in the target's tokens. For each node the draft reads its own tokens for the same text, and its
logits are moved to the target's tokens before anything is drawn. The noise is therefore keyed by those.

A node's text may tokenise differently from its parent's, so the draft's rows are not the trees' nodes. They form
a tree of their own, below the *settled* text, whose tokens can no longer change.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from saguaro.arrays import Ints, stacked, taken
from saguaro.drafters.paged import PagedDrafter, draw_candidates, merge_candidates
from saguaro.kv.batch import Batch, BranchRows
from saguaro.runtime.runner import Runner
from saguaro.sampling.coupling import Candidates, Coupling
from saguaro.speculation.drafter import Adoption
from saguaro.speculation.trees import DraftSequence, DraftTrees
from saguaro.text.translation import Translation

Tokens = tuple[int, ...]


@dataclass
class TranslatedText:
    """A sequence in the draft's tokens."""

    settled: list[int]
    open_tokens: list[int] = field(default_factory=list)  # the target's verified tokens after the settled text
    verified: int = 0  # how many of the sequence's tokens those two cover
    tails: dict[Tokens, Tokens] = field(default_factory=dict)  # by a node's path: the draft's tokens after `settled`
    slots: dict[Tokens, int] = field(default_factory=dict)  # by tail: where in the scratch table its last token ran


class TailRow(NamedTuple):
    seq_index: int
    tail: Tokens


class TranslatingDrafter(PagedDrafter[Runner]):
    def __init__(self, runner: Runner, coupling: Coupling, vocab: int, max_rows: int, translation: Translation) -> None:
        super().__init__(runner, coupling, vocab, max_rows)
        self._translation = translation
        self._target_tokens = translation.target_tokens(runner.vocab)[None]
        self._texts: dict[DraftSequence, TranslatedText] = {}

    def open(self, sequence: DraftSequence) -> None:
        tokens = self._prompt_to_read(sequence)
        cut, settled = self._translation.settle(tokens)
        opening = self._translation.opening
        if self._translation.encode(tokens[:1]) != opening:
            settled = opening + settled
        self._texts[sequence] = TranslatedText(settled, tokens[cut:], len(sequence.tokens))
        super().open(sequence)

    def close(self, trees: DraftTrees, sequence: DraftSequence) -> None:
        super().close(trees, sequence)
        del self._texts[sequence]
        self._shrink_scratch()

    def candidates_after(self, trees: DraftTrees, nodes: Ints, proposing: bool) -> Candidates:
        reads, has_run = self._prepare_reads(trees, nodes)
        free_slots = self._reserve_slots()
        rows: dict[TailRow, int] = {}  # to their places in the pass
        outputs = []
        for index in np.flatnonzero(has_run).tolist():
            seq_index = int(trees.nodes.seq_index[nodes[index]])
            text = self._texts[trees.sequences[seq_index]]
            tail = self._tail(text, tuple(trees.path(nodes[index])))
            has_run[index] = self._assign_slots(text, TailRow(seq_index, tail), free_slots, rows)
            if has_run[index]:
                outputs.append(rows[TailRow(seq_index, tail)])
        batch = self._batch_of(reads)
        if rows:
            batch = batch.with_branches(self._branch_rows(trees, list(rows), np.array(outputs, np.int64)))
        parts = list(self._run(trees, batch, nodes[has_run], proposing))
        self._commit_reads(reads)
        return merge_candidates(parts, has_run, trees.num_candidates)

    def adopt(self, trees: DraftTrees, adoptions: Sequence[Adoption]) -> None:
        sequences = [trees.sequences[seq_index] for seq_index, _ in adoptions]
        self._runner.commit([(self._tables[sequence], self._advance(sequence)) for sequence in sequences])
        for sequence in sequences:
            self._publish(sequence)
        self._shrink_scratch()

    def _text(self, sequence: DraftSequence) -> list[int]:
        return self._texts[sequence].settled

    def _readable(self, sequence: DraftSequence) -> int:
        return len(self._texts[sequence].settled)

    def _advance(self, sequence: DraftSequence) -> list[int]:
        """Takes in the sequence's new tokens. Returns the slots of as much of the newly settled text as has run."""
        before, table = self._texts[sequence], self._tables[sequence]
        gained = tuple(sequence.tokens[before.verified :])
        tokens = [*before.open_tokens, *gained]
        cut, newly_settled = self._translation.settle(tokens)
        settled = tuple(newly_settled)
        ran = [before.slots[start] for start in _starts(settled) if start in before.slots]
        if not table.reserve(table.length + len(ran)):
            ran = []
        before.settled += settled
        after = TranslatedText(before.settled, tokens[cut:], len(sequence.tokens))
        self._texts[sequence] = after
        if len(ran) == len(settled):
            _carry_over(before, after, gained, settled)
        return [self._scratch.slot(slot) for slot in ran]

    def _tail(self, text: TranslatedText, path: Tokens) -> Tokens:
        if path not in text.tails:
            text.tails[path] = tuple(self._translation.encode([*text.open_tokens, *path]))
        return text.tails[path]

    def _assign_slots(
        self, text: TranslatedText, wanted: TailRow, free_slots: Iterator[int], rows: dict[TailRow, int]
    ) -> bool:
        """Adds the rows that a tail's logits need, and says whether there was room for them."""
        if not 0 < len(wanted.tail) < self._runner.max_positions - len(text.settled):
            return False
        for start in _starts(wanted.tail):
            if start not in text.slots:
                if (slot := next(free_slots, None)) is None:
                    return False
                text.slots[start] = slot
                rows[TailRow(wanted.seq_index, start)] = len(rows)
        rows.setdefault(wanted, len(rows))
        return True

    def _reserve_slots(self) -> Iterator[int]:
        """Yields free slots, and grows the scratch table to hold each one as it is taken."""
        in_use = {slot for text in self._texts.values() for slot in text.slots.values()}
        for slot in range(min(self._scratch.reach, self._runner.pool.scratch_tokens)):
            if slot not in in_use:
                self._scratch.reserve(slot + 1)
                yield slot

    def _shrink_scratch(self) -> None:
        slots = (slot for text in self._texts.values() for slot in text.slots.values())
        self._scratch.shrink(max(slots, default=-1) + 1)

    def _branch_rows(self, trees: DraftTrees, rows: list[TailRow], outputs: Ints) -> BranchRows:
        texts = [self._texts[sequence] for sequence in trees.sequences]
        slots = np.zeros((len(rows), max(len(tail) for _, tail in rows)), np.int64)
        for own_slots, (seq_index, tail) in zip(slots, rows, strict=True):
            own_slots[: len(tail)] = [self._scratch.slot(texts[seq_index].slots[start]) for start in _starts(tail)][
                ::-1
            ]
        tables = [self._tables[sequence] for sequence in trees.sequences]
        return BranchRows(
            tables=[table.pages for table in tables],
            states=np.array([table.state for table in tables]),
            seq_indices=np.array([seq_index for seq_index, _ in rows]),
            tokens=np.array([tail[-1] for _, tail in rows]),
            shared=np.array([len(texts[seq_index].settled) for seq_index, _ in rows]),
            depths=np.array([len(tail) - 1 for _, tail in rows]),
            slots=slots,
            outputs=outputs,
        )

    def _run(self, trees: DraftTrees, batch: Batch, nodes: Ints, proposing: bool) -> Iterator[Candidates]:
        """Two nodes may have one text, and so one row. The batch's outputs are therefore in no order."""
        backend, parts = self._runner.backend, []
        for index, part in enumerate(batch.split(self._max_rows)):
            logits = backend.spread(self._runner.run(part), self._target_tokens, self._vocab)
            own = np.flatnonzero(batch.outputs // self._max_rows == index)
            if len(own):
                parts.append((own, draw_candidates(self._coupling, backend, logits, trees, nodes[own], proposing)))
        if parts:
            found = stacked(*(candidates for _, candidates in parts))
            yield taken(found, np.concatenate([own for own, _ in parts]).argsort())


def _carry_over(before: TranslatedText, after: TranslatedText, gained: Tokens, settled: Tokens) -> None:
    """Keeps the rows of the branch that has become the proposal, so that a hit repeats no work."""
    for path, tail in before.tails.items():
        if path[: len(gained)] == gained and tail[: len(settled)] == settled:
            rest = tail[len(settled) :]
            after.tails[path[len(gained) :]] = rest
            kept = [start for start in _starts(rest) if settled + start in before.slots]
            after.slots |= {start: before.slots[settled + start] for start in kept}


def _starts(tokens: Tokens) -> list[Tokens]:
    """Its first token, its first two, and so on up to all."""
    return [tokens[: count + 1] for count in range(len(tokens))]
