"""The memory of a model's caches. A `PagePool` only hands out slot numbers, and these hold what is in the slots."""

from saguaro.kv.changes import Changes
from saguaro.kv.pages import PagePool
from saguaro.models.architecture import Decoder
from saguaro.ops.backend import ModelBackend
from saguaro.ops.rules import Cache, StateShape


class Caches:
    def __init__(self, decoder: Decoder, backend: ModelBackend, pool: PagePool) -> None:
        architecture = decoder.architecture
        assert pool.hybrid or not (architecture.window or architecture.is_recurrent), "this model needs a hybrid pool"
        self._backend = backend
        self.by_layer: dict[int, Cache] = {}
        self._full: list[Cache] = []
        self._windowed: list[Cache] = []
        self._recurrent: list[Cache] = []
        for layer, shape in architecture.caches(decoder.shard).items():
            if isinstance(shape, StateShape):
                cache = backend.state_cache(shape, pool.state_count, pool.recent_slots)
                self._recurrent.append(cache)
            elif shape.is_windowed:
                cache = backend.kv_cache(shape, pool.recent_slots, decoder.kv_dtype)
                self._windowed.append(cache)
            else:
                cache = backend.kv_cache(shape, pool.pages * pool.page_size, decoder.kv_dtype)
                self._full.append(cache)
            self.by_layer[layer] = cache

    def apply(self, changes: Changes) -> None:
        """Carries out the copies that the page tables have asked for."""
        backend = self._backend
        if changes.restores:
            destinations, sources = zip(*changes.restores.items(), strict=True)
            backend.copy_states(self._recurrent, sources, destinations)
        for caches, moves in ((self._full, changes.moves), (self._windowed, changes.recent_moves)):
            if moves:
                sources, destinations = zip(*moves, strict=True)
                backend.copy_slots(caches, sources, destinations)
        for fold in changes.folds:
            backend.fold(self._recurrent, fold.state, fold.position, fold.slots)
