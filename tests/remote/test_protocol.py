"""Fuzzes both ends with damaged copies of real messages. Either may refuse; neither may fail otherwise."""

import copy
import math
from collections import deque
from unittest.mock import Mock

import msgspec
import pytest

from saguaro import SamplingParams
from saguaro.checkpoints.sources import open_model
from saguaro.config import Settings
from saguaro.errors import SaguaroError, SpeculatorError
from saguaro.launch.models import load_vocabulary
from saguaro.launch.speculator_service import SpeculatorService
from saguaro.models.aux_states import HALF_BYTES
from saguaro.policy.policy import Policy
from saguaro.sampling.rejection import Rejection
from saguaro.sampling.state import ResolvedSamplingParams
from saguaro.speculation.config import DraftParams, TreeConfig
from saguaro.speculation.messages import DraftRequest, DraftStep, Open, States
from saguaro.text.vocabulary import Vocabulary
from saguaro.transport import protocol, worker
from saguaro.transport.channel import ChannelClosed, decode
from saguaro.transport.messages import Close, Closed, Failed, FromSpeculator, Propose, Proposed, Ready, ToSpeculator
from tests import tiny
from tests.fuzzing import fuzz, fuzzer, with_bytes_changed
from tests.heads.oracles import HEADS
from tests.rig import Rig

ODD_INTEGERS = [-1, 0, 1, 2, 5, 6, 32, 33, 64, 255, 264, 4096, 2**20, 2**31, 2**63, 2**64 - 1, -(2**63)]
ODD_FLOATS = [0.0, -1.0, 1e-320, 1e-9, 0.5, 1.0, 2.0, 1e8, 1e300, math.nan, -math.inf]
ODD_TEXTS = ["", "none", "ngram", "ahead", "prefill", "rejection", "Ready", "Closed", "start: /a+/", "x" * 100_000]
ODD = [*ODD_INTEGERS, *ODD_FLOATS, *ODD_TEXTS, None, True, False, b"", bytes(96), [], [0] * 40, {}, {0: 0}]

VOCAB = 6  # of the rig's models
PROMPTS = [[1, 2, 3, 1, 2], [4]]
PARAMS = SamplingParams(seed=1, max_tokens=9, top_k=4, presence_penalty=0.5, logit_bias={2: 1})


def places_in(node):
    """Each container at any depth, with each of its keys. Of a long one only the last few count."""
    keys = list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else []
    for key in keys[-16:]:
        yield node, key
        yield from places_in(node[key])


def damaged(frame, rng):
    """Most changes keep the types, so that they get past the decoder."""
    try:
        tree = [msgspec.msgpack.decode(frame)]
    except (msgspec.DecodeError, UnicodeDecodeError):
        return frame
    if rng.random() < 0.1:
        return with_bytes_changed(frame, rng)
    (node, key), manner = rng.choice(list(places_in(tree))), rng.random()
    old = node[key]
    if isinstance(node, dict) and isinstance(key, int) and manner < 0.5:
        node[rng.choice(ODD_INTEGERS)] = node.pop(key)
    elif isinstance(old, list) and manner < 0.5:
        node[key] = rng.choice([old * 2, old * (400 // (1 + len(old))), old[:-1], old[::-1]])
    elif node is not tree and manner < 0.05:
        del node[key]
    else:
        alike = [value for value in ODD if type(value) is type(old)]
        node[key] = copy.deepcopy(rng.choice(alike if alike and manner < 0.9 else ODD))
    return msgspec.msgpack.encode(tree[0])


def framed(message, rng, share):
    """That share of the frames is damaged, and some of those in several places."""
    frame = msgspec.msgpack.encode(message)
    for _ in range(rng.choice([1, 1, 2, 3]) if rng.random() < share else 0):
        frame = damaged(frame, rng)
    return frame


class Wire:
    """One side of a link. What it sends may arrive damaged, twice, or not at all."""

    def __init__(self, kind, inbox, outbox, rng, share):
        self.decoder, self.inbox, self.outbox = msgspec.msgpack.Decoder(kind), inbox, outbox
        self.rng, self.share = rng, share

    def send(self, message):
        copies = self.rng.choice([0, 2]) if self.rng.random() < self.share / 10 else 1
        self.outbox.extend(framed(message, self.rng, self.share) for _ in range(copies))

    def receive(self, timeout_s):
        return decode(self.decoder, self.inbox.popleft()) if self.inbox else None


class CheckedLink:
    """The engine's channel to a real worker, with the checks of both ends between them."""

    def __init__(self, speculator, rng, shares, allows_trees, refusals):
        there, back = deque(), deque()
        self.speculator, self.rng, self.refusals = speculator, rng, refusals
        self.near = protocol.EngineEnd(Wire(FromSpeculator, back, there, rng, shares[0]), VOCAB, allows_trees)
        self.far = protocol.SpeculatorEnd(Wire(ToSpeculator, there, back, rng, shares[1]), VOCAB)
        self.far.send(Ready([DraftStep("ahead", 4, 1.0, 1.001)], speculator.search_space))
        self.is_serving = True

    def send(self, message):
        self.near.send(message)
        try:
            while self.is_serving and (message := self.far.receive(0)):
                worker.handle(self.speculator, self.far, message, lambda: True)
                for _ in range(self.rng.randrange(5)):
                    self.speculator.work()
        except (ChannelClosed, SaguaroError) as error:
            self.refusals.append(str(error))
            self.far.send(Failed(str(error)))
            self.is_serving = False
        except Exception as error:  # the engine might take it for a broken link
            pytest.fail(f"the speculator raised {error!r}")

    def receive(self, timeout_s):
        try:
            return self.near.receive(timeout_s)
        except ChannelClosed as error:
            self.refusals.append(str(error))
            raise
        except Exception as error:
            pytest.fail(f"the engine's end raised {error!r}")

    def close(self):
        pass


def kind_of(refusal):
    """Without the details that quote the message."""
    return refusal.partition(" (")[0][:40]


@fuzzer
@pytest.mark.fallback
def test_fuzzed_conversations(monkeypatch):
    """A real engine talks to a real worker. Whichever of them is garbled, the engine finishes with the same tokens."""
    monkeypatch.setattr("saguaro.transport.remote.logger.disabled", True)
    expected = tiny.ids(Rig().generate(PROMPTS, PARAMS))

    def trial(rng):
        is_rejection, refusals = rng.random() < 0.25, []
        shares = rng.choice([(0.15, 0), (0, 0.15), (0.05, 0.05)])
        monkeypatch.setattr(
            "tests.rig.Loopback", lambda speculator, _: CheckedLink(speculator, rng, shares, not is_rejection, refusals)
        )
        # Its first start would wait for ever for a greeting that was lost.
        monkeypatch.setattr("tests.rig.RemoteSpeculator.wait_until_ready", lambda speculator: None)
        rig = Rig(
            coupling=Rejection() if is_rejection else None,
            planner=rng.choice(["probability", "probability", "geometric", "uniform"]),
            backup=rng.choice(["draft", "ngram", "auto"]),
            nodes=None if is_rejection else rng.choice([None, 6]),
            adaptive=rng.random() < 0.5,
            policy=rng.choice([None, Policy(), Policy(may_pause=True)]),
            pages=16,
            draft_pages=rng.choice([8, 60]),
        )
        tokens = tiny.ids(rig.generate(PROMPTS, PARAMS))
        # With rejection, the tokens depend on the draft. Only their distribution does not.
        assert list(map(len, tokens)) == [9, 9] if is_rejection else tokens == expected
        assert rig.engine.speculator.poll().held_pages >= 0
        return kind_of(refusals[0]) if refusals else "accepted"

    results = fuzz(trial, 120)
    assert len(results) >= 10 and results["accepted"] > 20


class Script:
    """Stands in for a service's listener. It lets the worker draft ahead between frames, and closes after the last."""

    def __init__(self, frames):
        self.frames, self.said = deque(frames), []
        self.decoder, self.send = msgspec.msgpack.Decoder(ToSpeculator), self.said.append
        self.pauses = 0

    def receive(self, timeout_s):
        self.pauses += 1
        if timeout_s == 0 and self.pauses % 4:
            return None
        if not self.frames:
            raise ChannelClosed("the script has ended")
        return decode(self.decoder, self.frames.popleft())


def hello_of(model):
    checkpoint = open_model(str(model))
    shape, vocabulary = checkpoint.architecture, load_vocabulary(checkpoint)
    return protocol.Hello(
        protocol.VERSION, "e", vocabulary, shape.vocab, "gumbel", 1.0, shape.hidden, len(shape.layers)
    )


def session(state_bytes):
    """Every round's outcome is a bonus token alone, which suits any proposal. A head is also given states."""
    sampling_params = ResolvedSamplingParams(1, 1.0, 4, 0.9, 0.01, 0.5, 0.5, 1.1, {2: 1.0}, (tiny.EOS,), 5)
    params = DraftParams({1: 0.01, 8: 0.02}, {1: 0.001, 8: 0.002}, {1: 0.001}, 0.001, 100.0)
    states = [States(0, 0, bytes(3 * state_bytes)), States(1, 0, bytes(2 * state_bytes))] if state_bytes else []
    return [
        Open(0, [1, 2, 3], [], sampling_params, TreeConfig.tree(6, 3, fixed_depth=False, fixed_size=False)),
        Open(1, [4], [64], ResolvedSamplingParams(grammar="start: /[a-z]+/"), TreeConfig.chain(3)),
        Propose(1, [DraftRequest(0, [7], 6, 3), DraftRequest(1, [65], 3, 3)], params, 2, states),
        Close(1),
        Propose(2, [DraftRequest(0, [8], 6, 3)], params, 1, [States(0, 3, bytes(state_bytes))] if state_bytes else []),
        Close(0),
    ]


@pytest.fixture(scope="module")
def services(target, draft, tmp_path_factory):
    """Each with a greeting and a session that it accepts: a draft, one with another tokenizer, n-grams, and a head."""
    foreign = tiny.save(tiny.random_model(), tmp_path_factory.mktemp("foreign"), tiny.byte_tokenizer(swap=(70, 71)))
    limits = {"kv_cache_tokens": 256, "max_num_seqs": 4, "threads": 1}
    found = [
        (SpeculatorService(Settings(name, **limits)), hello_of(target), session(0))
        for name in (draft, foreign, "ngram")
    ]
    kind, options = HEADS["eagle3"]
    head = kind(tmp_path_factory.mktemp("head"), **options)
    shape = open_model(str(head.draft), target=lambda: open_model(str(head.model))).architecture
    service = SpeculatorService(Settings(str(head.draft), **limits), str(head.model))
    return [*found, (service, hello_of(head.model), session(shape.aux_width * HALF_BYTES))]


def answers(service, hello, frames):
    script = Script(frames)
    with pytest.raises(ChannelClosed):
        service.draft_for(protocol.read_hello(hello), script)
    return [message for message in script.said if isinstance(message, Proposed)]


@fuzzer
def test_fuzzed_sessions(services):
    """A service with a real model hears a damaged greeting, or damaged messages after it."""
    for service, hello, messages in services:
        assert len(answers(service, msgspec.msgpack.encode(hello), map(msgspec.msgpack.encode, messages))) == 2

    def trial(rng):
        service, hello, messages = rng.choice(services)
        hurt = rng.choice([hello, hello, *messages])
        hello, *frames = (framed(message, rng, 1 if message is hurt else 0.03) for message in (hello, *messages))
        try:
            return f"{len(answers(service, hello, frames))} replies"
        except SaguaroError as error:
            return kind_of(str(error))

    results = fuzz(trial, 120)
    assert len(results) >= 10 and results["2 replies"] > 20


def test_a_greeting_of_another_version():
    with pytest.raises(SpeculatorError, match="speaks protocol 99"):
        protocol.read_hello(msgspec.msgpack.encode({"type": "Hello", "version": 99}))


@pytest.mark.parametrize("token", [-1, 2**63])
def test_a_greeting_with_an_impossible_token(token):
    hello = protocol.Hello(protocol.VERSION, "e", Vocabulary({token: "a"}, frozenset()), VOCAB, "gumbel", 1.0, 8, 2)
    with pytest.raises(SpeculatorError, match="an impossible token in the vocabulary"):
        protocol.read_hello(msgspec.msgpack.encode(hello))


def test_a_negative_count_of_pages_does_not_reach_the_metrics():
    link = protocol.EngineEnd(Mock(receive=lambda timeout_s: Closed(-1)), VOCAB, allows_trees=True)
    with pytest.raises(ChannelClosed, match="an impossible count"):
        link.receive(0)
