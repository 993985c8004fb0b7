"""The ranks of one model: their collectives, and a heartbeat that notices when one of them is lost."""

import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from saguaro.errors import RankError

# A rank that dies is noticed at once. One that freezes or is cut off is lost after this long.
SILENCE_S = 30.0
JOIN_S = 300.0
_HEARTBEAT_S = 0.2
_ABORT_S = 2.0
# A rank that has died shows in the heartbeat within this time.
_BLAME_S = 1.0
# An order starts with its length, and its first broadcast has this size. Most orders fit, and need no second one.
_FIRST_BYTES = 4096
_LENGTH = struct.Struct("<Q")


class Group:
    """`on_end` is called from another thread: with None once rank 0 has closed the group, or else with the error."""

    def __init__(
        self,
        store: distributed.Store,
        rank: int,
        size: int,
        address: str | None,
        on_end: Callable[[RankError | None], None],
    ) -> None:
        self.rank = rank
        self.size = size
        self._store = store
        self._address = address
        self._on_end = on_end
        self._nccl: Any = None
        self._lost: RankError | None = None
        self._barriers_reached = 0  # by this rank
        self._barriers_passed = 0  # the least that any rank has reached, as the last heartbeat told
        self._closing = threading.Event()
        self._changed = threading.Condition()
        with self._watched():
            store.set(f"joined/{rank}", "")
            store.wait([f"joined/{other}" for other in range(size)], timedelta(seconds=JOIN_S))
            self._heartbeats = self._gloo("pulses", SILENCE_S)
            self._sums = self._gloo("sums", 2 * SILENCE_S)
            # The other ranks wait for orders for as long as the engine is idle.
            self._orders = self._gloo("orders", 1e8 if rank else 2 * SILENCE_S)
        self._thread = threading.Thread(target=self._heartbeat, daemon=True)
        self._thread.start()

    def check(self) -> None:
        if self._lost is not None:
            raise self._lost

    def broadcast(self, order: bytes = b"") -> bytes:
        """Rank 0's bytes, on every rank."""
        framed = bytearray((_LENGTH.pack(len(order)) + order).ljust(_FIRST_BYTES, b"\0"))
        with self._watched():
            self._orders.broadcast(torch.frombuffer(framed, dtype=torch.uint8, count=_FIRST_BYTES), 0).wait()
            end = _LENGTH.size + _LENGTH.unpack_from(framed)[0]
            if end > _FIRST_BYTES:
                framed = framed.ljust(end, b"\0")
                self._orders.broadcast(torch.frombuffer(framed, dtype=torch.uint8, offset=_FIRST_BYTES), 0).wait()
        return bytes(framed[_LENGTH.size : end])

    def barrier(self) -> None:
        """Waits for every rank. Loading may take any time, so there is no timeout while the others are alive."""
        with self._changed:
            self._barriers_reached += 1
            self._changed.wait_for(lambda: self._lost or self._barriers_passed >= self._barriers_reached)
        self.check()

    def all_reduce(self, x: Tensor) -> None:
        if not x.numel():
            return
        # A ring all-reduce adds each element in an order that depends on where it lies, and so on the batch.
        # Gathering the parts and adding them in the ranks' order gives a row the same bits in any batch.
        parts = list(x.new_empty(self.size, *x.shape))
        with self._watched(uses_nccl=x.is_cuda):
            self._connect_for(x).allgather([parts], [x.contiguous()]).wait()
        x.copy_(sum(parts[1:], parts[0]))

    def gather(self, x: Tensor) -> list[Tensor]:
        """Every rank's tensor on rank 0, and none elsewhere. They have one shape."""
        parts = [] if self.rank else list(x.new_empty(self.size, *x.shape))
        if x.numel():
            with self._watched(uses_nccl=x.is_cuda):
                self._connect_for(x).gather([parts] if parts else [], [x], distributed.GatherOptions()).wait()
                if x.is_cuda and parts:  # a pass that was cut short must not be taken for a result
                    torch.cuda.current_stream(x.device).synchronize()
        self.check()
        return parts

    def close(self) -> None:
        self._closing.set()
        self.wait()

    def wait(self) -> None:
        """Until the group is closed or lost."""
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _connect_for(self, x: Tensor) -> Any:
        """The process group for a tensor's device. That of NCCL is made when it is first needed."""
        if x.is_cuda and self._nccl is None:
            store = distributed.PrefixStore("nccl", self._store)
            self._nccl = distributed.ProcessGroupNCCL(
                store, self.rank, self.size, distributed.ProcessGroupNCCL.Options()
            )
        return self._nccl if x.is_cuda else self._sums

    def _gloo(self, name: str, timeout_s: float) -> Any:
        gloo: Any = distributed.ProcessGroupGloo
        store = distributed.PrefixStore(name, self._store)
        timeout = timedelta(seconds=timeout_s)
        if self._address is None:  # GLOO_SOCKET_IFNAME decides
            return gloo(store, self.rank, self.size, timeout)
        options = gloo._Options()
        options._devices = [gloo.create_device(self._address)]
        options._timeout = timeout
        options._threads = 1
        return gloo(store, self.rank, self.size, options)

    def _heartbeat(self) -> None:
        """Every rank keeps sharing whether it still runs, and how many barriers it has reached. Each gets the least."""
        least: Any = distributed.AllreduceOptions()
        least.reduceOp = distributed.ReduceOp.MIN
        running = True
        try:
            while running:
                is_closing = self._closing.wait(_HEARTBEAT_S)
                state = torch.tensor([not is_closing, self._barriers_reached])
                with self._watched():
                    self._heartbeats.allreduce([state], least).wait()
                with self._changed:
                    running, self._barriers_passed = state.tolist()
                    self._changed.notify_all()
        except RankError:
            with self._changed:
                self._changed.notify_all()
        if self._nccl is not None:
            # Aborting ends NCCL's stuck kernels at once, but returns only when the graphs that captured them are gone.
            aborting = threading.Thread(target=self._nccl.abort, daemon=True)
            aborting.start()
            aborting.join(_ABORT_S)
        self._on_end(self._lost if running else None)

    @contextmanager
    def _watched(self, uses_nccl: bool = False) -> Iterator[None]:
        """Turns a failed collective into a RankError.

        Gloo fails only when a peer is gone. NCCL also has faults of its own, so the heartbeat gets time to tell which.
        """
        self.check()
        try:
            yield
        except RuntimeError as error:
            if uses_nccl:
                with self._changed:
                    self._changed.wait_for(lambda: self._lost, _BLAME_S)
                self.check()
                cause = " ".join(str(error).split())
                self._lost = RankError(
                    f"NCCL failed on rank {self.rank} of {self.size}, though no rank has died: {cause}"
                )
                raise self._lost from error
            self._lost = RankError(
                f"rank {self.rank} of {self.size} lost another rank, which died or stopped answering; "
                "the model cannot run without it"
            )
            raise self._lost from error
