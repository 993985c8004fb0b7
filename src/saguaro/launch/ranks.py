"""Starts the ranks of a tensor-parallel target: as child processes, or as torchrun has started them."""

import logging
import os
import socket
import sys
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

import msgspec
from torch import distributed

from saguaro.config import Settings
from saguaro.errors import RankError, SaguaroError
from saguaro.kv.changes import Changes
from saguaro.kv.hybrid import pool_of
from saguaro.kv.pages import PAGE_SIZE, HybridConfig, PagePool
from saguaro.launch.child import ChildChannel
from saguaro.launch.models import Model, ModelCache, open_target, target_model
from saguaro.launch.rank_info import RankInfo
from saguaro.machine.hardware import Hardware
from saguaro.machine.placement import Devices, Placement, taking_turns
from saguaro.models.aux_states import AuxLayers
from saguaro.parallel.group import Group
from saguaro.parallel.runner import Pass, ShardRunner
from saguaro.runtime.runner import Runner
from saguaro.transport.channel import ChannelClosed

logger = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"


class Invitation(msgspec.Struct):
    settings: Settings
    info: RankInfo
    port: int


class NewRunner(msgspec.Struct, tag=True):
    """Replaces a rank's runner."""

    placement: Placement  # of all the ranks on rank 0's host
    pages: int
    hybrid: HybridConfig | None
    aux_layers: AuxLayers


class TensorParallelGroup:
    """The other ranks, as rank 0 commands them. `on_loss` is called from another thread."""

    def __init__(self, settings: Settings, info: RankInfo, on_loss: Callable[[RankError], None]) -> None:
        self._info = info
        children: list[ChildChannel] = []

        def on_end(error: RankError | None) -> None:
            for child in children:
                child.close()
            if error is not None:
                on_loss(error)

        try:
            if info.by_torchrun:
                store, address = _torchrun_store()
            else:
                store, address = _invite(settings, info, children), _LOOPBACK
            self._group = Group(store, 0, info.size, address, on_end)
        except BaseException:
            on_end(None)
            raise
        # Also runs if the engine is dropped, or is still open when the interpreter exits.
        self._close = weakref.finalize(self, _close, self._group, os.getpid())

    def close(self) -> None:
        self._close()

    def runner(self, model: Model, placement: Placement, pool: PagePool) -> Runner:
        """It replaces any earlier one."""
        self._group.broadcast(msgspec.msgpack.encode(NewRunner(placement, pool.pages, pool.hybrid, model.aux_layers)))
        own = placement.of_rank(0, self._info.local_size)
        return ShardRunner(*model.loaded(own), pool, self._group, model.aux_layers)


def _close(group: Group, creator_pid: int) -> None:
    if os.getpid() == creator_pid:  # a fork must leave the ranks to its parent
        group.close()


def _invite(settings: Settings, info: RankInfo, children: list[ChildChannel]) -> distributed.Store:
    # Left to itself, the store would listen on every interface.
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = distributed.TCPStore(
        _LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    for rank in range(1, info.size):
        children.append(ChildChannel("saguaro.launch.rank_process", bool))
        children[-1].send(Invitation(settings, replace(info, rank=rank, local_rank=rank), port))
    for rank, child in enumerate(children, 1):
        try:
            child.receive(None)
        except ChannelClosed as error:
            raise RankError(f"rank {rank} could not start: {error}") from None
    return store


def _torchrun_store() -> tuple[distributed.Store, str | None]:
    """The store, and this host's address on the way to it: a host's own name often resolves to loopback."""
    store, _, _ = next(distributed.rendezvous("env://"))
    family, _, _, _, master = socket.getaddrinfo(os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"])[0]
    with socket.socket(family, socket.SOCK_DGRAM) as route:
        route.connect(master)
        return store, None if "GLOO_SOCKET_IFNAME" in os.environ else route.getsockname()[0]


def follow(settings: Settings, info: RankInfo, port: int = 0) -> NoReturn:
    """The whole life of a rank other than 0. The process ends with the group."""
    if info.by_torchrun:
        store, address = _torchrun_store()
    else:
        store, address = distributed.TCPStore(_LOOPBACK, port), _LOOPBACK
    try:
        group = Group(store, info.rank, info.size, address, _leave)
    except RankError as error:
        _leave(error)
    try:
        _obey(settings, info, group)
    except RankError as error:
        group.wait()  # the pulse knows whether rank 0 closed the group
        _leave(error)
    except SaguaroError as error:
        _leave(RankError(f"rank {info.rank}: {error}"))


def _obey(settings: Settings, info: RankInfo, group: Group) -> NoReturn:
    orders = msgspec.msgpack.Decoder(NewRunner | Pass | Changes)
    model_cache = ModelCache()
    runner = None
    while True:
        match orders.decode(group.broadcast()):
            case NewRunner(placement, pages, hybrid, aux_layers):
                if info.rank != info.local_rank:  # another host, with cores of its own
                    on = Devices(placement.device, placement.device)
                    placement = taking_turns(settings, Hardware.detect(), on).target
                own = placement.of_rank(info.local_rank, info.local_size)
                runner = None  # frees the old cache before the new one is made
                model = target_model(settings, open_target(settings), own.device, model_cache, info.rank)
                runner = ShardRunner(*model.loaded(own), pool_of(pages, PAGE_SIZE, None, hybrid), group, aux_layers)
            case order:
                assert runner is not None
                runner.follow(order)


def _leave(error: RankError | None) -> NoReturn:
    """At once, since the main thread may be stuck in a collective."""
    if error is not None:
        logger.error("Error: %s", error)
    sys.stdout.flush()
    os._exit(0 if error is None else 1)
