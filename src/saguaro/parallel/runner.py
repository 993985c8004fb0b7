"""A runner whose model is spread over ranks.

Rank 0 broadcasts every pass and every change to the caches as an *order*, which the other ranks follow. They decide
nothing themselves, so the ranks stay in step whatever their timing.
"""

import msgspec
import numpy as np
import torch

from saguaro.kv.batch import FIELDS, Batch, Extras
from saguaro.kv.changes import Changes
from saguaro.kv.pages import PagePool
from saguaro.models.architecture import Decoder
from saguaro.models.aux_states import NO_AUX_LAYERS, AuxLayers
from saguaro.models.shard import Shard
from saguaro.ops.backend import Backend, Logits, Outputs
from saguaro.parallel.group import Group
from saguaro.runtime.runner import Runner


class Pass(msgspec.Struct, tag=True):
    """A batch, as the bytes of its arrays."""

    arrays: list[bytes]
    page_size: int
    recent: "Pass | None"
    states: bytes | None
    extras: Extras | None = None

    @staticmethod
    def of(batch: Batch) -> "Pass":
        arrays = [array.tobytes() for array in (batch.rows, batch.pages, batch.slots, batch.outputs)]
        states = None if batch.states is None else batch.states.tobytes()
        return Pass(arrays, batch.page_size, Pass.of(batch.recent) if batch.recent else None, states, batch.extras)

    def batch(self) -> Batch:
        rows, pages, slots, outputs = (np.frombuffer(array, np.int32).copy() for array in self.arrays)
        recent = self.recent.batch() if self.recent else None
        rows = rows.reshape(-1, FIELDS)
        states = None if self.states is None else np.frombuffer(self.states, np.float32).reshape(len(rows), -1).copy()
        return Batch(rows, pages, slots, outputs, self.page_size, recent, states, extras=self.extras)


class ShardRunner(Runner):
    def __init__(
        self, decoder: Decoder, backend: Backend, pool: PagePool, group: Group, aux_layers: AuxLayers = NO_AUX_LAYERS
    ) -> None:
        """Every rank has the same `aux_layers`, since those decide which rows go through the last layers."""
        group.barrier()  # ranks load at their own pace, and capturing a graph already needs them all
        super().__init__(decoder, backend, pool, group.all_reduce, aux_layers)
        if group.rank:  # every rank has the whole residual stream, so only rank 0 needs to keep it
            self.kept_states = None
        self._group = group
        shares = (Shard(rank, group.size).share(decoder.architecture.vocab) for rank in range(group.size))
        self._widths = list(map(len, shares))

    def compute(self, batch: Batch) -> Outputs:
        """For rank 0, which gets the logits of the whole vocabulary."""
        self._group.broadcast(msgspec.msgpack.encode(Pass.of(batch)))
        own, emitted = super().compute(batch)
        logits = torch.cat([part[:, :width] for part, width in zip(self._gather(own), self._widths, strict=True)], 1)
        return Outputs(logits if isinstance(own, torch.Tensor) else logits.numpy(), emitted)

    def apply(self, changes: Changes) -> None:
        self._group.broadcast(msgspec.msgpack.encode(changes))
        super().apply(changes)

    def follow(self, order: Pass | Changes) -> None:
        if isinstance(order, Changes):
            super().apply(order)
        else:
            self._gather(super().compute(order.batch()).logits)

    def _gather(self, own: Logits) -> list[torch.Tensor]:
        """The ranks' shares of the vocabulary may differ in width, so each is padded to the widest."""
        padding = max(self._widths) - own.shape[1]
        return self._group.gather(torch.nn.functional.pad(torch.as_tensor(own), (0, padding)))
