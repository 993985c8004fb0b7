"""Messages on a stream socket."""

import random
import socket
from contextlib import closing

import msgspec
import pytest

from saguaro.transport.channel import SocketChannel


@pytest.fixture
def ends():
    one, other = socket.socketpair()
    with closing(SocketChannel(one, bytes)) as sender, closing(SocketChannel(other, bytes)) as receiver:
        yield sender, receiver


def test_messages_of_any_size_arrive_whole_and_in_order(ends):
    sender, receiver = ends
    rng = random.Random(0)
    sent = [rng.randbytes(size) for size in (0, 1, 9_000_000, 3, 70_000, 0, 500_000, 2)]
    for message in sent:
        sender.send(message)
    for message in sent:
        while (received := receiver.receive(0)) is None:
            sender.receive(0)  # which sends what had no room
        assert received == message
    assert receiver.receive(0) is None


def test_the_states_of_a_round_need_no_second_call_from_their_sender(ends):
    sender, receiver = ends
    states = bytes(300_000)
    sender.send(states)
    assert receiver.receive(0) == states


def test_a_raw_field_outlives_the_next_message(ends):
    sender, receiver = ends
    receiver.expect(msgspec.Raw)
    sender.send("first")
    sender.send("later")
    received = [receiver.receive(0), receiver.receive(0)]
    assert list(map(msgspec.msgpack.decode, received)) == ["first", "later"]
