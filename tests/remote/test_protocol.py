"""Fuzzes both ends with damaged copies of a real conversation. Either may refuse; neither may fail otherwise."""

import contextlib
import copy
import math
import random

import msgspec
import pytest

from saguaro import SamplingParams
from saguaro.errors import SpeculatorError
from saguaro.sampling.rejection import Rejection
from saguaro.speculation import protocol, worker
from saguaro.speculation.channel import ChannelClosed, decode
from saguaro.speculation.messages import FromSpeculator, Reply, ToSpeculator
from saguaro.text.vocabulary import Vocabulary
from tests.rig import Loopback, Rig

ODD = [
    -1,
    0,
    1,
    5,
    6,
    33,
    2**31,
    2**63,
    -(2**63),
    1e-320,
    0.5,
    1e300,
    math.nan,
    -math.inf,
    None,
    True,
    "",
    [],
    [0] * 40,
    {},
]
PROMPTS, PARAMS = (
    [[1, 2, 3, 1, 2], [4]],
    SamplingParams(seed=1, max_tokens=9, top_k=4, presence_penalty=0.5, logit_bias={2: 1}),
)


def damaged(message, rng):
    frame = bytearray(msgspec.msgpack.encode(message))
    if rng.random() < 0.25:
        at = rng.randrange(len(frame))
        frame[at : at + rng.randrange(3)] = rng.randbytes(rng.randrange(3))
        return frame
    tree, places = [msgspec.msgpack.decode(frame)], []
    unseen = [tree]
    while unseen:
        node = unseen.pop()
        keys = list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else []
        places += [(node, key) for key in keys]
        unseen += [node[key] for key in keys]
    node, key = rng.choice(places)
    node[key] = node[key] * 2 if isinstance(node[key], list) and rng.random() < 0.3 else copy.deepcopy(rng.choice(ODD))
    return msgspec.msgpack.encode(tree[0])


class Wire:
    """Hands over one frame at a time, and damages some."""

    def __init__(self, kind, rng):
        self.decoder, self.rng, self.message = msgspec.msgpack.Decoder(kind), rng, None

    def carried(self, message):
        hurt = self.rng.random() < 0.2
        return decode(self.decoder, damaged(message, self.rng) if hurt else msgspec.msgpack.encode(message))


@pytest.mark.fallback
def test_a_damaged_speculator_cannot_break_the_engine(monkeypatch):
    monkeypatch.setattr("saguaro.speculation.remote.logger.disabled", True)
    wire, refused = Wire(FromSpeculator, random.Random(0)), []
    receive, send = Loopback.receive, Loopback.send

    class Inner:
        def __init__(self, link):
            self.send = lambda message: send(link, message)
            self.receive = lambda timeout_s: (message := receive(link, timeout_s)) and wire.carried(message)

    def end(link):
        return link.__dict__.setdefault(
            "end", protocol.EngineEnd(Inner(link), 6, allows_trees=link is not rigs[1].link)
        )

    def checked(link, timeout_s):
        link.replies.clear()
        try:
            return end(link).receive(timeout_s)
        except ChannelClosed as error:
            refused.append(str(error).partition("(")[0])
            raise

    rigs = [Rig(nodes=6), Rig(coupling=Rejection())]
    expected = rigs[0].generate(PROMPTS, PARAMS)
    monkeypatch.setattr(Loopback, "send", lambda link, message: end(link).send(message))
    monkeypatch.setattr(Loopback, "receive", checked)
    for _ in range(300):
        for rig in rigs:
            rig.now_s += 100
        assert [r.outputs for r in rigs[0].generate(PROMPTS, PARAMS)] == [r.outputs for r in expected]
        assert all(len(r.outputs[0].token_ids) == 9 for r in rigs[1].generate(PROMPTS, PARAMS))
    assert len(set(refused)) >= 6


def test_a_damaged_engine_cannot_break_the_speculator(monkeypatch):
    said, send = [], Loopback.send
    monkeypatch.setattr(
        Loopback, "send", lambda link, message: said.append(copy.deepcopy(message)) or send(link, message)
    )
    Rig(adaptive=True, nodes=6).generate(PROMPTS, PARAMS)
    wire, refused, replies = Wire(ToSpeculator, random.Random(0)), set(), []

    class Script:
        def __init__(self):
            self.left, self.send = iter(said), replies.append

        def receive(self, timeout_s):
            return wire.carried(next(self.left))

    for _ in range(1500):
        speculator, end = Rig(pages=8, draft_pages=60).link.speculator, protocol.SpeculatorEnd(Script(), 6)
        try:
            for _ in said:
                worker.handle(speculator, end, end.receive(0))
                speculator.work()
        except (ChannelClosed, SpeculatorError) as error:
            refused.add(str(error)[:30])
    assert len(refused) >= 8
    assert sum(isinstance(reply, Reply) for reply in replies) > 500


def test_a_damaged_greeting():
    hello, rng = (
        protocol.Hello(protocol.VERSION, "e", Vocabulary({0: "a"}, frozenset({0})), 6, "gumbel", 1.0),
        random.Random(0),
    )
    assert protocol.read_hello(msgspec.msgpack.encode(hello)) == hello
    for _ in range(2000):
        with contextlib.suppress(SpeculatorError):
            assert protocol.read_hello(damaged(hello, rng)).vocab in range(1, 2**20 + 1)
    with pytest.raises(SpeculatorError, match="speaks protocol 99"):
        protocol.read_hello(msgspec.msgpack.encode({"type": "Hello", "version": 99}))
