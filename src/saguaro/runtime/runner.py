"""A decoder with a KV cache of its own: spans of tokens in, logits out."""

from collections.abc import Iterable, Sequence

from saguaro.kv.batch import TOKEN, Batch, Span
from saguaro.kv.pages import PagePool
from saguaro.kv.table import PageTable
from saguaro.models.decoder import Decoder
from saguaro.ops.backend import Backend, Logits, Reduce


class Runner:
    def __init__(self, decoder: Decoder, backend: Backend, pool: PagePool, reduce: Reduce | None = None) -> None:
        self.backend = backend
        self.pool = pool
        self.vocab = decoder.architecture.vocab
        self.max_positions = decoder.architecture.max_positions
        self._cache = cache = backend.cache(decoder.cache_shape(pool.pages * pool.page_size))
        self._run = backend.compile(lambda ops: decoder.forward(ops, cache, reduce))

    def forward(self, spans: Sequence[Span]) -> Logits:
        """Writes the KV of every token, and returns the logits that the spans ask for, in order."""
        return self.run(Batch.of(spans, self.pool.page_size))

    def run(self, batch: Batch) -> Logits:
        # A partner with a longer padded vocabulary may choose an id that this model has no row for.
        # Only a draft ever meets one, and a draft is free to read it as any token.
        batch.rows[:, TOKEN] %= self.vocab
        return self._run(batch)

    def commit(self, paths: Iterable[tuple[PageTable, Sequence[int]]]) -> None:
        """Extends each table by an accepted path, given as the slots that its tokens ran in.

        This is all that a rollback is, for the target and the draft alike: what ran off the path is
        overwritten later. The tables must have room.
        """
        sources, destinations = [], []
        for table, slots in paths:
            for position, source in enumerate(slots, table.length):
                destination = table.slot(position)
                if source != destination:
                    sources.append(source)
                    destinations.append(destination)
            table.length += len(slots)
        if sources:
            self.copy_slots(sources, destinations)

    def copy_slots(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        self.backend.copy_slots(self._cache, sources, destinations)
