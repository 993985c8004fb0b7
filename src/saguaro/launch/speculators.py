"""Starts the speculator: in this thread, a thread of its own, a child process or another host."""

import contextlib
import enum
import secrets
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import msgspec

from saguaro.checkpoints.checkpoint import Checkpoint
from saguaro.config import Settings
from saguaro.extras import require
from saguaro.launch import drafting
from saguaro.launch.child import ChildChannel
from saguaro.launch.drafting import DraftSetup
from saguaro.launch.models import Model, load_vocabulary
from saguaro.machine.placement import make_backend
from saguaro.runtime.runner import Runner
from saguaro.speculation.messages import States
from saguaro.speculation.speculator import NoSpeculator, Speculator
from saguaro.transport import protocol, worker
from saguaro.transport.channel import Channel, SocketChannel
from saguaro.transport.messages import FromSpeculator, Propose, ToSpeculator
from saguaro.transport.remote import RemoteSpeculator

# A thread cannot be killed. One that has not noticed its channel close by then is left to itself.
_THREAD_END_S = 5.0


class SpeculatorKind(enum.StrEnum):
    NONE = "none"  # plain decoding
    INLINE = "inline"  # drafts in the engine's thread, in turns with the target
    THREAD = "thread"  # drafts ahead, on the target's GPU
    PROCESS = "process"  # drafts ahead, in a child process
    REMOTE = "remote"  # drafts ahead, on another host


@contextlib.contextmanager
def local_speculator(
    kind: SpeculatorKind,
    setup: DraftSetup,
    draft: Model | None = None,
    start_target: Callable[[], Runner] | None = None,
) -> Iterator[Speculator]:
    """`draft` saves loading the weights again, where they are to run in this process.

    The target is started first only where the two take turns, since the draft may then read its cache.
    """
    speculator: Speculator = NoSpeculator()
    match kind:
        case SpeculatorKind.INLINE:
            speculator = drafting.make_inline(setup, draft, start_target() if start_target else None)
        case SpeculatorKind.THREAD:
            speculator = _ThreadSpeculator(partial(_ThreadChannel, setup, draft))
        case SpeculatorKind.PROCESS:
            speculator = RemoteSpeculator(partial(_start_child, setup))
    # Weights that only the probe needed must not live as long as this context.
    del draft
    try:
        yield speculator
    finally:
        speculator.shutdown()


@contextlib.contextmanager
def distant_speculator(settings: Settings, target: Checkpoint) -> Iterator[RemoteSpeculator]:
    require("remote", "a speculator on another host")
    from saguaro.transport.network import EngineChannel, Keys, numeric

    assert settings.speculator is not None
    keys = Keys.needed_for(settings.speculator)
    address = numeric(settings.speculator)
    shape = target.architecture
    hello = protocol.Hello(
        version=protocol.VERSION,
        engine=secrets.token_hex(8),
        vocabulary=load_vocabulary(target),
        vocab=shape.vocab,
        coupling=settings.coupling,
        saguaro_c=settings.saguaro_c,
        hidden=shape.hidden,
        layers=len(shape.layers),
    )
    encoded = msgspec.Raw(msgspec.msgpack.encode(hello))

    def connect() -> Channel:
        channel = EngineChannel(address, keys)
        channel.send(encoded)
        return protocol.EngineEnd(channel, shape.vocab, drafting.make_coupling(settings).allows_trees, hello.layers)

    speculator = RemoteSpeculator(connect)
    try:
        speculator.wait_until_ready()
        yield speculator
    finally:
        speculator.shutdown()


def _start_child(setup: DraftSetup) -> ChildChannel:
    channel = ChildChannel("saguaro.launch.speculator_process", FromSpeculator)
    channel.send(setup)
    return channel


class _ThreadSpeculator(RemoteSpeculator):
    def give_states(self, states: Sequence[States]) -> None:
        """They stay on the device, which the thread shares."""
        self._unsent_states += states


class _ThreadChannel(SocketChannel):
    """The hidden states of each `Propose` do not go through the socket, but beside it, as they are."""

    def __init__(self, setup: DraftSetup, draft: Model | None) -> None:
        # Built here, as a process may capture only one graph at a time.
        speculator = drafting.make_ahead(setup, draft)
        stream = make_backend(setup.placement, setup.settings.backend).own_stream()
        ours, theirs = socket.socketpair()
        super().__init__(ours, FromSpeculator)
        self._states: deque[list[States]] = deque()

        def run() -> None:
            channel = _ThreadEnd(theirs, self._states)
            with contextlib.closing(channel), worker.reporting_failure(channel), stream:
                worker.serve(speculator, channel)

        self._thread = threading.Thread(target=run, name="speculator", daemon=True)
        self._thread.start()

    def send(self, message: object) -> None:
        if isinstance(message, Propose):
            self._states.append(message.states)
            message = msgspec.structs.replace(message, states=[])
        super().send(message)

    def close(self) -> None:
        super().close()
        self._thread.join(_THREAD_END_S)


class _ThreadEnd(SocketChannel):
    def __init__(self, link: socket.socket, states: deque[list[States]]) -> None:
        super().__init__(link, ToSpeculator)
        self._states = states

    def receive(self, timeout_s: float | None) -> Any:
        message = super().receive(timeout_s)
        if isinstance(message, Propose):
            message.states = self._states.popleft()
        return message
