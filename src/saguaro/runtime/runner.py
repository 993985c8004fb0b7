"""A decoder with caches of its own: spans of tokens in, logits out."""

from collections.abc import Iterable, Sequence

from saguaro.kv.batch import TOKEN, Batch, Span
from saguaro.kv.changes import Changes
from saguaro.kv.pages import PagePool
from saguaro.kv.table import PageTable
from saguaro.models.decoder import Decoder
from saguaro.ops.backend import Backend, Logits, Reduce
from saguaro.runtime.caches import Caches


class Runner:
    def __init__(self, decoder: Decoder, backend: Backend, pool: PagePool, reduce: Reduce | None = None) -> None:
        self.backend = backend
        self.pool = pool
        self.vocab = decoder.architecture.vocab
        self.max_positions = decoder.architecture.max_positions
        self._caches = caches = Caches(decoder, backend, pool)
        self._run = backend.compile(lambda ops: decoder.forward(ops, caches.by_layer, reduce))

    def forward(self, spans: Sequence[Span]) -> Logits:
        """Writes the KV of every token, and returns the logits that the spans ask for, in order."""
        return self.run(Batch.of(spans, self.pool.page_size))

    def run(self, batch: Batch) -> Logits:
        # A partner with a longer padded vocabulary may choose an id that this model has no row for.
        # Only a draft ever meets one, and a draft is free to read it as any token.
        batch.rows[:, TOKEN] %= self.vocab
        if changes := self.pool.take_changes():
            self.apply(changes)
        return self.compute(self.pool.locate(batch))

    def commit(self, paths: Iterable[tuple[PageTable, Sequence[int]]]) -> None:
        """Extends each table by an accepted path, given as the slots that its tokens ran in.

        This is all that a rollback is, for the target and the draft alike: what ran off the path is
        overwritten later. The tables must have room.
        """
        changes = self.pool.take_changes()
        for table, slots in paths:
            table.advance(slots, changes)
        if changes:
            self.apply(changes)

    def compute(self, batch: Batch) -> Logits:
        """This and `apply` are all that touches the model, so they are what other ranks follow."""
        return self._run(batch)

    def apply(self, changes: Changes) -> None:
        self._caches.apply(changes)
