"""Runners for the three kinds of head: those that step, those that draft a block, and those with no cache."""

from collections.abc import Callable

import numpy as np

from saguaro.arrays import Floats, Ints
from saguaro.errors import ModelError
from saguaro.kv.batch import Batch, ChosenOnDevice, MaskedBlock, OwnArray, Span
from saguaro.kv.pages import PagePool
from saguaro.models.architecture import Decoder
from saguaro.models.blocks.run import Run
from saguaro.models.blocks.weights import HEAD
from saguaro.models.heads import assistant, dflash, eagle3
from saguaro.models.heads.head import Head
from saguaro.ops.backend import Backend, Logits, Outputs, Ranking
from saguaro.runtime.caches import Caches
from saguaro.runtime.runner import Runner

# Of a block's row, this many of the best logits are kept. The others would hardly ever be drawn.
KEPT_LOGITS = 64

# What a row of the assistant attends to: a length in the target's cache, and its pages.
Context = tuple[int, list[int]]


class HeadRunner(Runner):
    def __init__(self, decoder: Decoder, backend: Backend, pool: PagePool, caches: Caches | None = None) -> None:
        super().__init__(decoder, backend, pool, caches=caches)
        assert isinstance(decoder.architecture, Head)
        self.head = decoder.architecture
        self.tables = decoder.steps.tables
        self._read_states: Callable[[Batch], Outputs] | None = None
        if read_states := decoder.steps.read_states:
            by_layer = self.caches.by_layer
            self._read_states = backend.compile(lambda ops: read_states(Run(ops, by_layer)), self.head.aux_width)

    def _zero_states(self, rows: int) -> OwnArray:
        return self.backend.state_arrays.zeros(rows, self.head.state_width)


class SteppingRunner(HeadRunner):
    """EAGLE-3 and MTP: each row takes a state in, and gives one for the next step."""

    def __init__(self, decoder: Decoder, backend: Backend, pool: PagePool) -> None:
        super().__init__(decoder, backend, pool)
        self._drafted_tokens: OwnArray | None = None  # with a reduced vocabulary, the target's token for each logit
        if (offsets := self.tables.get(eagle3.OFFSETS)) is not None:
            tokens = np.arange(len(offsets)) + offsets.astype(np.int64)
            if tokens.min() < 0 or tokens.max() >= self.vocab:
                raise ModelError(f"the head was made for another target: its d2t leaves this one's {self.vocab} tokens")
            self._drafted_tokens = backend.state_arrays.from_host(tokens[None])

    def own_states(self, aux_states: OwnArray) -> OwnArray:
        """Turns the target's auxiliary hidden states into those that a step takes."""
        if self._read_states is None:
            return aux_states
        # These rows use no cache, so they may all name one slot.
        rows = [Span([0], 0, [0], 0)] * len(aux_states)
        states = self._read_states(Batch.of(rows, self.pool.page_size)._replace(states=aux_states)).states
        assert states is not None
        return states[: len(aux_states)]

    def step(self, batch: Batch) -> tuple[Logits, OwnArray]:
        """For each row that wants them: logits over the target's vocabulary, and the next step's state."""
        logits, states = self.compute(self.prepare(batch))
        assert states is not None
        if self._drafted_tokens is not None:
            logits = self.backend.spread(logits, self._drafted_tokens, self.vocab)
        return logits, states[: len(logits)]

    def run(self, batch: Batch) -> Logits:
        if batch.states is None:
            batch = batch._replace(states=self._zero_states(len(batch.rows)))
        logits, _ = self.step(batch)
        return logits


class BlockRunner(HeadRunner):
    """DFlash: one pass drafts a whole block."""

    head: dflash.DFlash

    def run(self, batch: Batch) -> Logits:
        """Adds the batch's states to the context."""
        assert self._read_states is not None
        return self._read_states(self.prepare(batch)).logits

    def draft(self, blocks: list[MaskedBlock]) -> tuple[Ranking, Floats | None]:
        """The best tokens of each masked row, and its vector for the selector. Here the host waits for them."""
        logits, vectors = self._run_blocks(blocks)
        count = self.head.selector.top_k if self.head.selector else min(KEPT_LOGITS, self.vocab)
        wanted = [] if vectors is None else [vectors[: len(logits)]]
        tokens, scores, *found = self.backend.state_arrays.to_host(*self.backend.top_k(logits, count), *wanted)
        return Ranking(tokens, scores), found[0] if found else None

    def selection_terms(self, previous: Ints, candidates: Ints, vectors: Floats) -> Floats:
        """What the selector adds to the logit of each row's candidates, after that row's previous token."""
        wanted = self.tables[dflash.PREDECESSORS][previous] * vectors
        terms: Floats = np.einsum("rd,rkd->rk", wanted, self.tables[dflash.SUCCESSORS][candidates])
        return terms

    def dummy_run(self, rows: int) -> Logits:
        """A pass over that many made-up blocks, to be timed. They all use the same few slots."""
        size = self.head.block_size
        table = self.pool.table()
        table.reserve(size)
        block = MaskedBlock([self.head.mask_token] * size, 0, table.pages, list(map(table.slot, range(size))), size - 1)
        logits = self._run_blocks([block] * rows).logits
        table.release()
        return logits

    def _run_blocks(self, blocks: list[MaskedBlock]) -> Outputs:
        return self.compute(self.prepare(Batch.of_blocks(blocks, self.pool.page_size)))


class AssistantRunner(HeadRunner):
    """Gemma 4's assistant, which reads the target's caches and has none of its own."""

    head: assistant.Assistant

    def __init__(self, decoder: Decoder, backend: Backend, target: Runner) -> None:
        super().__init__(decoder, backend, target.pool, target.caches)
        if clusters := self.head.clusters:
            members = self.tables[assistant.ORDERING].reshape(clusters.count, -1).astype(np.int64)
            self._members = backend.state_arrays.from_host(members.clip(0, self.vocab - 1))
            self._output_matrix = backend.state_arrays.from_host(self.tables[HEAD.role])

    def step(
        self, tokens: list[int], states: OwnArray, contexts: list[Context], chosen: ChosenOnDevice | None = None
    ) -> tuple[Logits, OwnArray]:
        """Each row's logits, and its next state."""
        size = self.pool.page_size
        blocks = []
        for token, (length, pages) in zip(tokens, contexts, strict=True):
            # A row has to name a slot, though it writes none. That of the last verified position is sure to exist.
            page, offset = divmod(length - 1, size)
            blocks.append(MaskedBlock([token], length, pages, [pages[page] * size + offset], 1))
        batch = Batch.of_blocks(blocks, size)._replace(states=states, chosen=chosen)
        scores, emitted = self.compute(self.prepare(batch))
        assert emitted is not None
        own, width = emitted[: len(tokens)], self.head.state_width
        next_states, normed = own[:, :width], own[:, width:]
        logits = self._logits_in_clusters(scores, normed) if self.head.clusters else scores
        return logits, next_states

    def dummy_run(self, rows: int) -> Logits:
        table = self.pool.table()
        table.reserve(1)
        logits, _ = self.step([0] * rows, self._zero_states(rows), [(1, table.pages)] * rows)
        table.release()
        return logits

    def _logits_in_clusters(self, scores: Logits, normed: OwnArray) -> Logits:
        """Computes logits for the tokens of each row's best clusters. Every other token gets minus infinity."""
        assert self.head.clusters is not None
        arrays = self.backend.state_arrays
        best, _ = self.backend.top_k(scores, self.head.clusters.kept)
        tokens = arrays.take(self._members, best).reshape(len(best), -1)
        return self.backend.spread(arrays.products(self._output_matrix, tokens, normed), tokens, self.vocab)


def head_runner(decoder: Decoder, backend: Backend, pool: PagePool, target: Runner | None) -> HeadRunner:
    if isinstance(decoder.architecture, assistant.Assistant):
        assert target is not None
        return AssistantRunner(decoder, backend, target)
    if isinstance(decoder.architecture, dflash.DFlash):
        return BlockRunner(decoder, backend, pool)
    return SteppingRunner(decoder, backend, pool)
