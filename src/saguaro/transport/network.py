"""Channels between hosts, on ZeroMQ. With a shared secret, its CURVE mechanism authenticates and encrypts them."""

import contextlib
import hashlib
import ipaddress
import math
import os
import socket
import time
from dataclasses import dataclass
from typing import Any

import msgspec
import zmq
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from saguaro.errors import OptionError, SpeculatorError
from saguaro.transport.channel import ChannelClosed, decode
from saguaro.transport.messages import Failed, FromSpeculator, ToSpeculator
from saguaro.transport.protocol import Hello, read_hello

SECRET_VARIABLE = "SAGUARO_SPECULATOR_SECRET"
SHORTEST_SECRET = 16
# Room for the largest vocabulary's table. A longer frame ends the connection before it is read.
MAX_FRAME_BYTES = 16 << 20
# Each end drops a connection that is silent for this long. ZeroMQ's own thread sends the heartbeats.
_SILENCE_MS = 5000


@dataclass(frozen=True)
class Keys:
    """Both key pairs follow from the secret. scrypt makes guessing it from recorded traffic slow."""

    speculator: bytes
    engine: bytes

    @staticmethod
    def needed_for(address: str) -> "Keys | None":
        secret = os.environ.get(SECRET_VARIABLE, "").strip()
        if not secret and all(ip.is_loopback for ip in _resolve(address)):
            return None
        if len(secret) < SHORTEST_SECRET:
            raise OptionError(
                f"{address} needs a shared secret of at least {SHORTEST_SECRET} characters: "
                f"set {SECRET_VARIABLE} on both hosts, for example to the output of `openssl rand -hex 24`"
            )
        stretched = hashlib.scrypt(os.fsencode(secret), salt=b"saguaro speculator", n=2**14, r=8, p=1, dklen=64)
        return Keys(z85.encode(stretched[:32]), z85.encode(stretched[32:]))

    def callback(self, domain: str, key: bytes) -> bool:
        """Whether a client that proved this public key may come in. The name is the authenticator's."""
        return key == zmq.curve_public(self.engine)


def _resolve(address: str) -> list[ipaddress.IPv4Address | ipaddress.IPv6Address]:
    """IPv4 first, so that both ends read a name such as localhost alike."""
    host = address.removeprefix("tcp://").rpartition(":")[0].strip("[]")
    try:
        found = {ipaddress.ip_address(entry[4][0]) for entry in socket.getaddrinfo(host, None)}
    except (OSError, UnicodeError) as error:
        raise SpeculatorError(f"cannot find the host {host}: {error}") from None
    return sorted(found, key=lambda ip: (ip.version, int(ip)))


def numeric(address: str) -> str:
    ip = _resolve(address)[0]
    host = str(ip) if ip.version == 4 else f"[{ip}]"
    port = address.rpartition(":")[2]
    return f"tcp://{host}:{port}"


def _socket(context: zmq.Context[Any], kind: int, address: str) -> zmq.Socket[bytes]:
    link: zmq.Socket[bytes] = context.socket(kind)
    link.linger, link.maxmsgsize, link.ipv6 = 0, MAX_FRAME_BYTES, "[" in address
    link.heartbeat_ivl, link.heartbeat_timeout = _SILENCE_MS // 5, _SILENCE_MS
    link.handshake_ivl = link.connect_timeout = _SILENCE_MS
    return link


def _left_ms(deadline: float | None) -> int | None:
    return None if deadline is None else max(0, math.ceil(1000 * (deadline - time.monotonic())))


class EngineChannel:
    """One connection. ZeroMQ may not renew it, since the other end would have forgotten the sequences."""

    def __init__(self, address: str, keys: Keys | None) -> None:
        self._address, self._context = address, zmq.Context()
        self._link = link = _socket(self._context, zmq.DEALER, address)
        # The speculator's silence is met with a deadline, which bounds what piles up here.
        link.reconnect_ivl, link.sndhwm = -1, 0
        if keys is not None:
            link.curve_serverkey = zmq.curve_public(keys.speculator)
            link.curve_publickey, link.curve_secretkey = zmq.curve_public(keys.engine), keys.engine
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED
        self._monitor, self._shook_hands = link.get_monitor_socket(events), False
        self._poller, self._decoder = zmq.Poller(), msgspec.msgpack.Decoder(FromSpeculator)
        for source in (link, self._monitor):
            self._poller.register(source, zmq.POLLIN)
        link.connect(address)

    def send(self, message: ToSpeculator | Hello | msgspec.Raw) -> None:
        with contextlib.suppress(zmq.Again):  # a broken link shows at the next read
            self._link.send(msgspec.msgpack.encode(message), zmq.NOBLOCK)

    def receive(self, timeout_s: float | None) -> FromSpeculator | None:
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        while ready := dict(self._poller.poll(_left_ms(deadline))):
            if self._link not in ready:
                self._note(recv_monitor_message(self._monitor)["event"])
            elif frame := self._link.recv():  # an empty one only tests the link
                message: FromSpeculator = decode(self._decoder, frame)
                return message
            elif deadline is not None and time.monotonic() > deadline:
                break
        return None

    def close(self) -> None:
        self._context.destroy(0)

    def _note(self, event: int) -> None:
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._shook_hands = True
        elif event == zmq.EVENT_CLOSED:
            raise ChannelClosed(f"nothing answers at {self._address}")
        elif self._shook_hands:
            raise ChannelClosed(f"the link to {self._address} was lost")
        else:
            raise ChannelClosed(f"{self._address} refused the handshake; is {SECRET_VARIABLE} the same on both hosts?")


class Listener:
    """A speculator's socket, and its channel to the one engine that it last accepted."""

    def __init__(self, address: str) -> None:
        keys, address = Keys.needed_for(address), numeric(address)
        self._context = zmq.Context()
        self._link = link = _socket(self._context, zmq.ROUTER, address)
        link.router_mandatory = True
        self._authenticator = None if keys is None else ThreadAuthenticator(self._context)
        if self._authenticator is not None and keys is not None:
            self._authenticator.start()
            self._authenticator.configure_curve_callback(credentials_provider=keys)
            link.curve_secretkey, link.curve_server = keys.speculator, True
        try:
            link.bind(address)
        except zmq.ZMQError as error:
            self.close()
            raise SpeculatorError(f"cannot listen on {address}: {os.strerror(error.errno or 0)}") from None
        self.address = link.getsockopt_string(zmq.LAST_ENDPOINT)
        self._decoder = msgspec.msgpack.Decoder(ToSpeculator)
        self._peer, self._engine = b"", ""
        self._next: tuple[bytes, Hello] | None = None

    def accept(self) -> Hello:
        self._peer = b""
        while self._next is None:
            self._greet(*self._read())
        self._peer, hello = self._next
        self._next = None
        self._engine = hello.engine
        return hello

    def send(self, message: FromSpeculator) -> None:
        self._write(self._peer, msgspec.msgpack.encode(message))

    def receive(self, timeout_s: float | None) -> ToSpeculator | None:
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        while self._link.poll(_left_ms(deadline)):
            peer, frame = self._read()
            if peer == self._peer:
                try:
                    message: ToSpeculator = decode(self._decoder, frame)
                except ChannelClosed as error:
                    raise SpeculatorError(str(error)) from None
                return message
            self._greet(peer, frame)
            if self._next is not None:
                raise ChannelClosed("another connection takes over")
        return None

    def close(self) -> None:
        if self._authenticator is not None:
            self._authenticator.stop()
        self._context.destroy(0)

    def _greet(self, peer: bytes, frame: bytes) -> None:
        try:
            hello = read_hello(frame)
            if self._peer and hello.engine != self._engine and self._write(self._peer, b""):
                raise SpeculatorError("it is drafting for another engine")
            self._next = peer, hello
        except SpeculatorError as error:
            self._write(peer, msgspec.msgpack.encode(Failed(str(error))))

    def _read(self) -> tuple[bytes, bytes]:
        peer, frame, *_ = self._link.recv_multipart()
        return peer, frame

    def _write(self, peer: bytes, frame: bytes) -> bool:
        """Says whether the peer is still connected."""
        try:
            self._link.send_multipart([peer, frame], zmq.NOBLOCK)
        except zmq.ZMQError:
            return False
        return True
