"""A runner whose model is spread over ranks. Every pass starts as an order from rank 0, so timing cannot part them."""

from collections.abc import Sequence

import msgspec
import torch

from saguaro.kv.batch import Span
from saguaro.kv.pages import PagePool
from saguaro.models.decoder import Decoder
from saguaro.models.shard import Shard
from saguaro.ops.backend import Backend, Logits
from saguaro.parallel.group import Group
from saguaro.runtime.runner import Runner


class Pass(msgspec.Struct, tag=True):
    spans: list[Span]


class Copy(msgspec.Struct, tag=True):
    sources: list[int]
    destinations: list[int]


class ShardRunner(Runner):
    def __init__(self, decoder: Decoder, backend: Backend, pool: PagePool, group: Group) -> None:
        group.barrier()  # ranks load at their own pace, and capturing a graph already needs them all
        super().__init__(decoder, backend, pool, group.all_reduce)
        self._group = group
        shares = (Shard(rank, group.size).tokens(decoder.architecture) for rank in range(group.size))
        self._widths = [share.stop - share.start for share in shares]

    def forward(self, spans: Sequence[Span]) -> Logits:
        """For rank 0, which gets the logits of the whole vocabulary."""
        self._group.broadcast(msgspec.msgpack.encode(Pass(list(spans))))
        own = super().forward(spans)
        logits = torch.cat([part[:, :width] for part, width in zip(self._gather(own), self._widths, strict=True)], 1)
        return logits if isinstance(own, torch.Tensor) else logits.numpy()

    def copy_slots(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        self._group.broadcast(msgspec.msgpack.encode(Copy(list(sources), list(destinations))))
        super().copy_slots(sources, destinations)

    def follow(self, order: Pass | Copy) -> None:
        if isinstance(order, Copy):
            super().copy_slots(order.sources, order.destinations)
        else:
            self._gather(super().forward(order.spans))

    def _gather(self, own: Logits) -> list[torch.Tensor]:
        return self._group.gather(torch.nn.functional.pad(torch.as_tensor(own), (0, max(self._widths) - own.shape[1])))
