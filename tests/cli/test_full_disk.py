"""Every write, on a full disk: one line says so, and what was written before stays whole."""

import json
import os
import resource
import subprocess
import sys
from contextlib import contextmanager

import pytest

from saguaro import SamplingParams
from saguaro.bench.round_log import read_round_log
from saguaro.cli.batch.result_file import ResultFile
from saguaro.config import Settings
from tests.processes import SAGUARO
from tests.server.conftest import serving

pytestmark = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")

SEEDED = ["--seed", 3, "--max-tokens", 8]
PLAN = ["plan", "--verify-ms", 18, "--draft-ms", 2.7, "--acceptance", 0.8, "--batch", 1]
FULL = "File too large"  # what the system says under `room_for`


@contextmanager
def room_for(size_bytes):
    """As on a disk that fills up, a write that would take a file past this size is cut short and the next one fails."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@contextmanager
def full(stream):
    with open("/dev/full", "w") as device, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, stream, device)
        yield


@pytest.fixture(autouse=True)
def cached_weights(plain):
    """So that the weight cache has nothing to write, and nothing to warn of."""


@pytest.fixture
def batch(saguaro, target, tmp_path):
    """The command for six prompts, of which the first takes longest. The model's digest is in the cache."""
    prompts = tmp_path / "in.jsonl"
    prompts.write_text("\n".join(json.dumps({"prompt": "a", "max_tokens": 4 if number else 40}) for number in range(6)))
    saguaro("generate", target, "a", *SEEDED, "--output", tmp_path / "other.jsonl")
    return ["generate", target, "--prompts", prompts, "--seed", 3, "--output", tmp_path / "out.jsonl"]


def indices(path):
    return [json.loads(line)["index"] for line in path.read_bytes().splitlines()]


def test_results_and_then_a_second_run_with_room(saguaro, batch):
    out = batch[-1]
    with room_for(2400):
        code, _, errors = saguaro(*batch)
    assert (code, errors.count(FULL), len(indices(out))) == (1, 1, 2)
    kept = out.read_bytes()

    out.write_bytes(kept + kept[:40])  # a crash tore a line, and there is no room to mend the file
    with room_for(0):
        code, _, errors = saguaro(*batch)
    assert (code, errors.count(FULL), out.read_bytes()) == (1, 1, kept + kept[:40])

    assert "6 of 6 results, 4 of them new" in saguaro(*batch)[2]
    assert set(kept.splitlines()) < set(out.read_bytes().splitlines())
    assert not list(out.parent.glob("*.partial"))


def test_results_that_cannot_be_put_in_order_are_still_there(saguaro, batch, monkeypatch):
    leave = ResultFile.__exit__

    def without_room(*arguments):
        with room_for(100):
            leave(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(ResultFile, "__exit__", without_room)
        code, _, errors = saguaro(*batch)
    assert (code, errors.count(FULL)) == (0, 1)
    assert indices(batch[-1]) != sorted(indices(batch[-1])) == [0, 1, 2, 3, 4, 5]
    saguaro(*batch)
    assert indices(batch[-1]) == [0, 1, 2, 3, 4, 5]


def test_standard_output_of_every_command(saguaro, target):
    bench = ["bench", target, "--num-prompts", 1, "--max-tokens", 2]
    generate = ["generate", target, *SEEDED]
    commands = [generate, [*generate, "--json"], ["chat", target, *SEEDED], bench, [*bench, "--json"]]
    for command in [*commands, PLAN, [*PLAN, "--json"], ["cache", "list"], ["--help"], ["--version"]]:
        with full("stdout"):
            code, _, errors = saguaro(*command, stdin=b"hi")
        assert (code, errors.count("No space")) == (1, 1), command
        assert errors.endswith("Error: cannot write standard output: No space left on device\n")


def test_a_full_standard_error_stops_no_work(saguaro, target, batch):
    with full("stderr"):
        assert saguaro(*batch)[0] == 0
        code, shown, _ = saguaro("chat", target, *SEEDED, stdin=b"/help\nhi")
    assert len(indices(batch[-1])) == 6
    assert (code, shown) == saguaro("chat", target, *SEEDED, stdin=b"hi")[:2]


def test_python_adds_no_complaint_as_it_exits():
    buffered = os.environ | {"PYTHONUNBUFFERED": ""}
    with open("/dev/full", "w") as device:
        done = subprocess.run([*SAGUARO, "--help"], stdout=device, stderr=subprocess.PIPE, env=buffered)
        assert (done.returncode, done.stderr.count(b"\n")) == (1, 1)
        assert subprocess.run([*SAGUARO, "--nonsense"], stderr=device, env=buffered).returncode == 2


def test_a_trace_keeps_its_whole_rounds(saguaro, target, tmp_path):
    command = ["generate", target, "hi", *SEEDED]
    with room_for(1000):
        code, shown, errors = saguaro(*command, "--trace", tmp_path / "trace.json")
    assert (code, shown, errors.count(FULL)) == (0, saguaro(*command)[1], 1)
    assert "prefill" in [event["name"] for event in json.loads((tmp_path / "trace.json").read_text() + "]")]


def test_a_server_goes_on_without_its_trace(target, plain, caplog):
    [expected] = plain.generate("hi", SamplingParams(seed=3, max_tokens=8))
    with serving(Settings(target, trace="/dev/full")) as served:
        for _ in range(2):
            reply = served.client.completions.create(model="tiny", prompt="hi", seed=3, max_tokens=8)
            assert reply.choices[0].text == expected.outputs[0].text
    assert caplog.text.count("No space left") == 1


def test_a_round_log_is_still_read_and_the_figures_are_still_shown(saguaro, target, tmp_path):
    log = tmp_path / "rounds.jsonl"
    flags = ["--draft", "ngram", "--modes", "sd", "--num-prompts", 1, "--round-log", log, "--json"]
    with room_for(5000):
        code, shown, errors = saguaro("bench", target, *flags)
    assert (code, errors.count(f"Cannot write {log}: {FULL}")) == (0, 1)
    assert json.loads(shown)["tables"]
    assert sum(bool(recording.rounds) for recording in read_round_log(log).values()) == 1


def test_the_caches(saguaro, target, tmp_path, monkeypatch):
    command = ["generate", target, "hi", *SEEDED, "--draft", "ngram"]
    monkeypatch.setenv("SAGUARO_CACHE_DIR", str(tmp_path))
    with room_for(10):
        code, shown, errors = saguaro(*command)
    weights, probes = (line for line in errors.splitlines() if FULL in line)
    assert "converted weights" in weights
    assert "probes" in probes
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    assert (code, shown) == saguaro(*command)[:2]


def test_a_saved_chat_is_not_damaged_and_the_chat_goes_on(saguaro, target, says, tmp_path):
    says("ok")
    saved = tmp_path / "chat.json"
    saguaro("chat", target, stdin=f"a\n/save {saved}".encode())
    kept = saved.read_bytes()
    with room_for(len(kept)):
        _, shown, errors = saguaro("chat", target, stdin=f"/load {saved}\nb\n/save {saved}\nc".encode())
    assert (shown, errors.count(FULL)) == ("ok\nok\n", 1)
    assert (saved.read_bytes(), list(tmp_path.iterdir())) == (kept, [saved])
