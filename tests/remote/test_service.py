"""saguaro speculator, and engines that use it."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager

import pytest

from saguaro import LLM, SaguaroError, SamplingParams
from saguaro.transport import network, protocol
from saguaro.transport.channel import ChannelClosed
from tests import tiny
from tests.processes import SAGUARO, announced, running, two_hosts, wait_for
from tests.remote import engine_host

SECRET = {network.SECRET_VARIABLE: "correct horse battery staple"}
PARAMS = SamplingParams(seed=1, max_tokens=30, ignore_eos=True)


@contextmanager
def service(draft, log, listen="127.0.0.1:0", prefix=(), more=()):
    command = [*prefix, *SAGUARO, "speculator", draft, "--listen", listen, "--backup", "draft"]
    command += ["--draft-quantization", "none", *more]
    with running(command, log, env=os.environ | SECRET) as process:
        yield announced(process, log, r"Listening on (\S+)\n")


@pytest.fixture(scope="module")
def address(target, tmp_path_factory):
    with service(target, tmp_path_factory.mktemp("service") / "log") as address:
        yield address


@pytest.fixture(autouse=True)
def secret(monkeypatch):
    monkeypatch.setenv(*next(iter(SECRET.items())))


def test_one_engine_after_another(target, plain, address):
    with LLM(target, speculator=address) as llm:
        with pytest.raises(SaguaroError, match="drafting for another engine"):
            LLM(target, speculator=address)
        assert llm.mode == "ssd"
        assert tiny.ids(llm.generate("a", PARAMS)) == tiny.ids(plain.generate("a", PARAMS))
    with LLM(target, speculator=address, coupling="rejection", mode="ssd", lookahead=3) as llm:
        assert llm.generate("a", PARAMS)[0].stats.tokens_per_round > 2


@pytest.mark.parametrize("wrong", ["another horse, another staple", ""])
def test_the_wrong_secret_gets_nothing(target, address, wrong, monkeypatch):
    monkeypatch.setenv(network.SECRET_VARIABLE, wrong)
    with pytest.raises(SaguaroError, match="refused the handshake; is SAGUARO_SPECULATOR_SECRET the same"):
        LLM(target, speculator=address)


def test_knowing_the_speculators_key_is_not_enough(address):
    keys = network.Keys.needed_for(address)
    with closing(network.EngineChannel(address, network.Keys(keys.speculator, keys.speculator))) as channel:
        channel.send("anything")
        with pytest.raises(ChannelClosed, match="refused the handshake"):
            channel.receive(10)


def test_the_handshake_checks_the_version(target, address, monkeypatch):
    monkeypatch.setattr(protocol, "VERSION", 99)
    with pytest.raises(SaguaroError, match="speaks protocol 99 and the speculator 4"):
        LLM(target, speculator=address)


def test_an_oversized_frame_ends_its_connection_alone(target, address):
    with closing(network.EngineChannel(address, network.Keys.needed_for(address))) as channel:
        channel.send(bytes(network.MAX_FRAME_BYTES))
        with pytest.raises(ChannelClosed, match="was lost"):
            channel.receive(20)
    with LLM(target, speculator=address, mode="ssd") as llm:
        assert llm.generate("a", PARAMS)[0].stats.accepted_tokens > 0


def test_addresses_that_cannot_be_used(target, monkeypatch):
    with socket.socket() as bound:  # ours, and not listening
        bound.bind(("127.0.0.1", 0))
        own = f"tcp://127.0.0.1:{bound.getsockname()[1]}"
        with pytest.raises(SaguaroError, match="nothing answers at"):
            LLM(target, speculator=own)
        with pytest.raises(SaguaroError, match=r"cannot listen on .* in use"):
            network.Listener(own)
    monkeypatch.delenv(network.SECRET_VARIABLE)
    assert network.Keys.needed_for("tcp://localhost:1") is None
    with pytest.raises(SaguaroError, match="needs a shared secret"):
        network.Keys.needed_for("tcp://0.0.0.0:1")


def test_on_another_host_through_delay_a_partition_and_a_restart(target, plain, tmp_path):
    expected = plain.generate(engine_host.PROMPT, engine_host.PARAMS)[0].outputs[0].text
    with two_hosts() as (near, far), ExitStack() as stack, ExitStack() as first:
        address = first.enter_context(service(target, tmp_path / "first", f"{far.address}:7461", far.prefix))
        command = [*near.prefix, sys.executable, "-m", engine_host.__name__, target, address]
        engine = stack.enter_context(subprocess.Popen(command, stdin=-1, stdout=-1, text=True, bufsize=1))
        stack.callback(engine.kill)

        def tokens_per_round(delay_s=0.0, meanwhile=lambda: None):
            print(delay_s, file=engine.stdin)
            assert engine.stdout.readline() == "started\n"
            meanwhile()
            text, rate, readable = json.loads(engine.stdout.readline())
            assert (text, readable) == (expected, False)
            return rate

        assert all(tokens_per_round(delay_s) > 3 for delay_s in (0, 0.005, 0.05))
        tokens_per_round(0.05, lambda: far.ip("link", "set", "wire", "down"))
        assert tokens_per_round() == 1
        far.ip("link", "set", "wire", "up")
        wait_for(lambda: tokens_per_round() > 3)

        tokens_per_round(0.05, first.close)
        assert tokens_per_round() == 1
        stack.enter_context(service(target, tmp_path / "second", address, far.prefix))
        wait_for(lambda: tokens_per_round() > 3)
