"""The memory behind a pool's numbers: one cache for each layer that keeps something."""

from saguaro.kv.changes import Changes
from saguaro.kv.pages import PagePool
from saguaro.models.decoder import Decoder
from saguaro.ops.backend import Backend
from saguaro.ops.rules import Cache, StateShape


class Caches:
    def __init__(self, decoder: Decoder, backend: Backend, pool: PagePool) -> None:
        shape = decoder.architecture
        assert pool.seating or not (shape.window or shape.is_recurrent), "this model needs a hybrid pool"
        self._backend = backend
        self.by_layer: dict[int, Cache] = {}
        self._whole: list[Cache] = []
        self._windows: list[Cache] = []
        self._recurrent: list[Cache] = []
        for layer, kept in shape.caches(decoder.shard).items():
            if isinstance(kept, StateShape):
                kind, cache = self._recurrent, backend.state_cache(kept, pool.state_count, pool.recent_slots)
            elif kept.is_windowed:
                kind, cache = self._windows, backend.kv_cache(kept, pool.recent_slots, decoder.kv_dtype)
            else:
                kind, cache = self._whole, backend.kv_cache(kept, pool.pages * pool.page_size, decoder.kv_dtype)
            kind.append(cache)
            self.by_layer[layer] = cache

    def apply(self, changes: Changes) -> None:
        backend = self._backend
        if changes.restores:
            backend.copy_states(self._recurrent, list(changes.restores.values()), list(changes.restores))
        for caches, moves in ((self._whole, changes.moves), (self._windows, changes.recent_moves)):
            if moves:
                backend.copy_slots(caches, *zip(*moves, strict=True))
        for fold in changes.folds:
            backend.fold(self._recurrent, fold.state, fold.position, fold.slots)
