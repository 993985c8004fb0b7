"""A decoder with caches of its own: spans of tokens in, logits out."""

import random
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from saguaro.kv.batch import TOKEN, Batch, Extras, Span
from saguaro.kv.changes import Changes
from saguaro.kv.pages import PagePool, PageTable
from saguaro.models.architecture import Decoder
from saguaro.models.aux_states import NO_AUX_LAYERS, AuxLayers
from saguaro.models.blocks.extras import Columns, ExtraSteps
from saguaro.models.blocks.run import Run, Value
from saguaro.ops.backend import Backend, Logits, Ops, Outputs, Reduce
from saguaro.ops.rules import Cache
from saguaro.runtime.caches import Caches
from saguaro.runtime.states import KeptStates

if TYPE_CHECKING:
    from saguaro.ops.cpu import CpuBackend

# A pass is compiled for each set of extras that batches bring, and this many are kept.
_MAX_FORMS = 8


class Runner:
    """`forward` and `run` make a pass, and `commit` adopts the rows of it that were accepted."""

    kept_states: KeptStates | None = None  # the auxiliary hidden states, if a drafter reads any

    def __init__(
        self,
        decoder: Decoder,
        backend: Backend,
        pool: PagePool,
        reduce: Reduce | None = None,
        aux_layers: AuxLayers = NO_AUX_LAYERS,
        caches: Caches | None = None,
        host: "CpuBackend | None" = None,
    ) -> None:
        """`caches` are another runner's, for a model that only reads those. `host` runs a split model's other part."""
        architecture = decoder.architecture
        self.backend = backend
        self.pool = pool
        self.vocab = architecture.vocab
        self.max_positions = architecture.max_positions
        self.caches = caches or Caches(decoder, backend, pool, host)
        if aux_layers:
            slots = pool.pages * pool.page_size
            self.kept_states = KeptStates(backend.state_arrays, aux_layers, architecture.hidden, slots)
        self.hidden = architecture.hidden
        self._adapters = tuple(decoder.adapters)
        # The compiled passes must not refer to the runner, or the cycle would keep its weights alive.
        compile_with = partial(_compile, decoder, backend, host, self.caches.by_layer, reduce, aux_layers)
        self._run = compile_with(None)
        self._with_extras = lru_cache(_MAX_FORMS)(compile_with)
        if self._adapters and backend.kind.compiles_slowly:
            self._with_extras(Extras(adapters=self._adapters))

    def adapters_for(self, used: Collection[str]) -> tuple[str, ...]:
        """Those to run in a pass whose rows use these. Where compiling is slow, one form of the pass has them all."""
        has_all = bool(used) and self.backend.kind.compiles_slowly
        return tuple(name for name in self._adapters if has_all or name in used)

    def forward(self, spans: Sequence[Span]) -> Logits:
        """Writes the KV of every token, and returns the logits that the spans ask for, in order."""
        return self.run(Batch.of(spans, self.pool.page_size))

    def run(self, batch: Batch) -> Logits:
        """As `forward`, for rows that are already laid out as a batch."""
        logits, emitted = self.compute(self.prepare(batch))
        if self.kept_states and emitted is not None:
            self.kept_states.write(batch, emitted)
        return logits

    def dummy_run(self, rows: int) -> Logits:
        """A pass over a made-up text, to be timed."""
        table = self.pool.table()
        table.reserve(rows)
        # The tokens differ, since equal rows would choose the same experts and so look free.
        span = table.span(random.Random(rows).choices(range(self.vocab), k=rows), rows)
        logits = self.forward([span])
        table.release()
        return logits

    def prepare(self, batch: Batch) -> Batch:
        """Applies the pool's pending changes to the caches, and returns the batch as `compute` takes it."""
        # A partner with a longer padded vocabulary may choose an id that this model has no row for.
        # Only a draft ever meets one, and a draft is free to read it as any token.
        batch.rows[:, TOKEN] %= self.vocab
        if changes := self.pool.take_changes():
            self.apply(changes)
        return self.pool.locate(batch)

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

    def compute(self, batch: Batch) -> Outputs:
        """The pass itself. Only this and `apply` touch the model, so other ranks repeat just these two."""
        run = self._with_extras(batch.extras) if batch.extras else self._run
        return run(batch)

    def apply(self, changes: Changes) -> None:
        self.caches.apply(changes)
        if self.kept_states:
            self.kept_states.move(changes.moves)


def _compile(
    decoder: Decoder,
    backend: Backend,
    host: "CpuBackend | None",
    caches: Mapping[int, Cache],
    reduce: Reduce | None,
    aux_layers: AuxLayers,
    extras: Extras | None,
) -> Callable[[Batch], Outputs]:
    hidden = decoder.architecture.hidden
    state_width = Columns(extras, hidden).width if extras else decoder.architecture.state_width

    def whole_pass(ops: Ops[Value]) -> Value:
        steps = ExtraSteps(ops, extras, hidden, decoder.adapters) if extras else None
        return decoder.steps.forward(Run(ops, caches, reduce, aux_layers, steps))

    if host is None:
        return backend.compile(whole_pass, state_width)
    from saguaro.runtime.split.passes import compile_split

    return compile_split(whole_pass, backend, host, state_width)
