"""A decoder with a KV cache of its own: spans of tokens in, logits out."""

from collections.abc import Sequence

from saguaro.kv.batch import TOKEN, Batch, Span
from saguaro.kv.pages import PagePool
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
        batch = Batch.of(spans, self.pool.page_size)
        # A partner with a longer padded vocabulary may choose an id that this model has no row for.
        # Only a draft ever meets one, and a draft is free to read it as any token.
        if max([max(span.tokens) for span in spans]) >= self.vocab:
            batch.rows[:, TOKEN] %= self.vocab
        return self._run(batch)

    def copy_slots(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        self.backend.copy_slots(self._cache, sources, destinations)
