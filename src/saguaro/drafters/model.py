"""Drafts with a small model. A sequence's line lives in a page table, and each branch in private slots."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from saguaro.drafters.drafter import Branch, Context, Drafter
from saguaro.kv.batch import Span
from saguaro.kv.table import PageTable
from saguaro.runtime.runner import Runner
from saguaro.sampling.coupling import Coupling, Guess
from saguaro.sampling.state import rows_of


@dataclass
class _Memory:
    """One sequence's KV."""

    table: PageTable
    written: int  # positions of the line that the table holds
    scratch: PageTable  # its slots are dealt out to branches, until one of them is adopted
    dealt: int = 0
    private: dict[Branch, list[int]] = field(default_factory=dict)  # a slot for each tail token that ran


class ModelDrafter(Drafter):
    def __init__(self, runner: Runner, coupling: Coupling, vocab: int, candidates: int) -> None:
        self._runner = runner
        self._coupling = coupling
        self._vocab = vocab  # the target's; ids past it are padding, and never proposed
        self._candidates = candidates
        self._memory: dict[Context, _Memory] = {}

    def open(self, context: Context) -> None:
        table = PageTable(self._runner.pool)
        self._memory[context] = _Memory(table, table.share_prefix(context.line), PageTable(self._runner.pool))

    def close(self, context: Context) -> None:
        memory = self._memory.pop(context)
        memory.scratch.release()
        memory.table.release()

    def held_pages(self) -> int:
        return self._runner.pool.pages - self._runner.pool.free_pages

    def backlog(self, context: Context) -> int:
        return max(0, context.verified - self._memory[context].written)

    def catch_up(self, context: Context, tokens: int) -> bool:
        memory = self._memory[context]
        end = memory.written + tokens
        if context.verified >= self._runner.max_positions or not memory.table.reserve(context.verified):
            return False
        self._runner.forward([Span(context.line[memory.written : end], memory.written, memory.table.pages, 0)])
        self._wrote(context, end)
        return True

    def adopt(self, branch: Branch) -> None:
        """Moves the branch's KV into the page table, so that a hit repeats no work."""
        memory = self._memory[branch.context]
        slots = memory.private.get(branch, [])
        end = min(memory.written, branch.fork)
        if slots and memory.table.reserve(end + len(slots)):
            self._runner.copy_slots(slots, [memory.table.slot(end + i) for i in range(len(slots))])
            end += len(slots)
        self._wrote(branch.context, end)
        memory.private.clear()
        memory.scratch.release()
        memory.dealt = 0

    def guess(self, branches: Sequence[Branch]) -> list[Guess | None]:
        families: dict[Context, list[Branch]] = {}
        for branch in branches:
            if branch.state.position < self._runner.max_positions:
                families.setdefault(branch.context, []).append(branch)
        spans: list[Span] = []
        rows: dict[Branch, int] = {}  # where each branch's logits will be
        row = 0
        for context, family in families.items():
            row = self._lay_out(context, family, spans, rows, row)
        if not rows:
            return [None] * len(branches)
        logits = rows_of(self._runner.forward(spans), list(rows.values()))
        if self._runner.vocab > self._vocab:
            logits = logits[:, : self._vocab]
        guesses = self._coupling.guess(self._runner.backend, logits, list(rows), self._candidates)
        found = dict(zip(rows, guesses, strict=True))
        return [found.get(branch) for branch in branches]

    def _lay_out(
        self, context: Context, family: list[Branch], spans: list[Span], rows: dict[Branch, int], row: int
    ) -> int:
        """Adds a span for what the branches lack of the line, and one for each tail. Returns the next row."""
        memory = self._memory[context]
        pages, end = memory.table.pages, max(branch.fork for branch in family)
        if not memory.table.reserve(end):
            return row
        # A branch without a tail takes its logits from the line's own row, which runs again if need be.
        bare = [branch for branch in family if not branch.tail]
        first = min((branch.fork - 1 for branch in bare), default=end)
        start = min(memory.written, first)
        if start < end:
            outputs = end - first
            spans.append(Span(context.line[start:end], start, pages, outputs))
            rows.update({branch: row + branch.fork - 1 - first for branch in bare})
            row += outputs
            memory.written = max(memory.written, end)
        for branch in family:
            slots = memory.private.setdefault(branch, [])
            ran, new = len(slots), len(branch.tail) - len(slots)
            if new and memory.scratch.reserve(memory.dealt + new):
                slots += map(memory.scratch.slot, range(memory.dealt, memory.dealt + new))
                memory.dealt += new
                spans.append(Span(branch.tail[ran:], branch.fork + ran, pages, 1, slots))
                rows[branch] = row
                row += 1
        return row

    def _wrote(self, context: Context, end: int) -> None:
        memory = self._memory[context]
        memory.written = end
        memory.table.publish(context.line, min(end, context.verified))
