"""The memory of a model's caches. A `PagePool` only hands out slot numbers, and these hold what is in the slots."""

from typing import Literal

from saguaro.kv.changes import Changes
from saguaro.kv.pages import PagePool
from saguaro.models.architecture import Decoder
from saguaro.ops.backend import ModelBackend
from saguaro.ops.rules import Cache, KvShape, StateShape

Kind = Literal["full", "windowed", "recurrent"]


class Caches:
    def __init__(
        self, decoder: Decoder, backend: ModelBackend, pool: PagePool, host: ModelBackend | None = None
    ) -> None:
        """`host` holds the caches of a split model's layers on the CPU."""
        architecture = decoder.architecture
        assert pool.hybrid or not (architecture.window or architecture.is_recurrent), "this model needs a hybrid pool"
        shapes = architecture.caches(decoder.shard)
        on_host = {layer: shapes.pop(layer) for layer in list(shapes) if decoder.split.has_layer_on_host(layer)}
        self._devices = [_DeviceCaches(shapes, decoder.kv_dtype, backend, pool)]
        if host:
            self._devices.append(_DeviceCaches(on_host, decoder.kv_dtype, host, pool))
        self.by_layer = {layer: cache for own in self._devices for layer, cache in own.by_layer.items()}

    def apply(self, changes: Changes) -> None:
        """Carries out the copies that the page tables have asked for."""
        for own in self._devices:
            own.apply(changes)

    def of_kind(self, kind: Kind) -> list[tuple[ModelBackend, Cache]]:
        """Each with the back end that holds it."""
        return [(own.backend, cache) for own in self._devices for cache in own.by_kind[kind]]


class _DeviceCaches:
    def __init__(
        self, shapes: dict[int, KvShape | StateShape], kv_dtype: str, backend: ModelBackend, pool: PagePool
    ) -> None:
        self.backend = backend
        self.by_layer: dict[int, Cache] = {}
        self._full: list[Cache] = []
        self._windowed: list[Cache] = []
        self._recurrent: list[Cache] = []
        self.by_kind = {"full": self._full, "windowed": self._windowed, "recurrent": self._recurrent}
        for layer, shape in shapes.items():
            if isinstance(shape, StateShape):
                cache = backend.state_cache(shape, pool.state_count, pool.recent_slots)
                self._recurrent.append(cache)
            elif shape.is_windowed:
                cache = backend.kv_cache(shape, pool.recent_slots, kv_dtype)
                self._windowed.append(cache)
            else:
                cache = backend.kv_cache(shape, pool.pages * pool.page_size, kv_dtype)
                self._full.append(cache)
            self.by_layer[layer] = cache

    def apply(self, changes: Changes) -> None:
        backend = self.backend
        if changes.restores and self._recurrent:
            destinations, sources = zip(*changes.restores.items(), strict=True)
            backend.copy_states(self._recurrent, sources, destinations)
        for caches, moves in ((self._full, changes.moves), (self._windowed, changes.recent_moves)):
            if moves and caches:
                sources, destinations = zip(*moves, strict=True)
                backend.copy_slots(caches, sources, destinations)
        for fold in changes.folds if self._recurrent else ():
            backend.fold(self._recurrent, fold.state, fold.position, fold.slots)
