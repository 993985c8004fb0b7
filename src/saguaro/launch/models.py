"""A model that is to be run: its checkpoint, its precision and its device. The weights load on first use."""

from dataclasses import dataclass

from saguaro.kv.pages import PagePool
from saguaro.launch.capacity import Footprint
from saguaro.machine.placement import Place, make_backend
from saguaro.models.checkpoint import Checkpoint
from saguaro.models.decoder import Decoder
from saguaro.models.loader import Precision, load_decoder
from saguaro.progress import progress
from saguaro.runtime.runner import Runner

# Loaded weights. Engines that are given the same shelf share them.
Shelf = dict[tuple[object, ...], Decoder]


@dataclass(frozen=True)
class Model:
    checkpoint: Checkpoint
    precision: Precision
    device: str
    backend: str
    shelf: Shelf

    @property
    def _key(self) -> tuple[object, ...]:
        return self.checkpoint.folder, self.precision, self.device, self.backend

    @property
    def footprint(self) -> Footprint:
        weight_bytes = 0 if self._key in self.shelf else self.precision.weight_bytes(self.checkpoint)
        return Footprint(
            self.checkpoint.name, self.device, weight_bytes, self.precision.kv_bytes_per_token(self.checkpoint)
        )

    @property
    def workload(self) -> str:
        """All that its speed depends on. The values of the weights do not count."""
        shape = self.checkpoint.architecture
        sizes = (shape.parameters, shape.layers, shape.hidden, shape.kv_heads, shape.vocab)
        return repr((sizes, self.checkpoint.dtype, self.precision, self.backend))

    def runner(self, place: Place, pool: PagePool) -> Runner:
        backend = make_backend(place, self.backend)
        if self._key not in self.shelf:
            with progress(f"Loading {self.checkpoint.name}", self.checkpoint.architecture.parameters) as advance:
                self.shelf[self._key] = load_decoder(self.checkpoint, backend, self.precision, advance)
        return Runner(self.shelf[self._key], backend, pool)
