"""The studies in simulated model time, on a made-up recording. No speed is asserted."""

import json
import sys
import time
from pathlib import Path

import msgspec
import pytest

pytest.importorskip("triton")

from benchmarks.paper import studies
from benchmarks.paper.recording import made_up
from benchmarks.paper.stand_in import Latency, Replay
from benchmarks.paper.stand_in_gpu import QueueingRunner
from saguaro.kv.batch import Batch, Span
from saguaro.ops.backend import Draws

TOKENS = 24


@pytest.fixture
def study(target, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)  # so that the child fails if it launches a kernel
    (tmp_path / "prompts.txt").write_text("one\ntwo\n")
    (tmp_path / "scores-0.0.json").write_bytes(msgspec.json.encode([made_up(0, TOKENS), made_up(1, TOKENS)]))

    def run(flags):
        places = ["--model", target, "--prompts", tmp_path / "prompts.txt", "--work", tmp_path, "--out", tmp_path]
        monkeypatch.setattr(sys, "argv", ["studies", *map(str, places), "--temperatures", "0", *flags.split()])
        studies.main()
        return {point["name"]: point for point in map(json.loads, capsys.readouterr().out.splitlines())}

    return run


def test_a_batch_may_be_larger_than_the_recording(study):
    points = study("--only speeds --num-prompts 2 --batches 4 --contestants ar sd sd-shortcut ssd")
    assert {name: point["batch"] for name, point in points.items()} == {"ssd": 4, "sd": 4, "sd-shortcut": 4, "ar": 4}
    assert points["ar"]["tokens_per_round"] == 1
    assert points["sd"]["tokens_per_round"] > 1.5
    assert points["ssd"]["hit_rate"] > 0


def test_a_recording_of_other_prompts_is_refused(study):
    study("--only speeds --num-prompts 2 --batches 1 --contestants ar")
    with pytest.raises(SystemExit, match="give another --work"):
        study("--only speeds --num-prompts 1 --batches 1 --contestants ar")


def test_the_stand_in_gpu_runs_its_passes_in_turn_while_the_host_goes_on(monkeypatch):
    now = [0.0]

    def clock():
        now[0] += 0.001
        return now[0]

    recorded = made_up(0, TOKENS)
    replay = Replay([recorded])
    runner = QueueingRunner(replay, Latency(1, 0))
    monkeypatch.setattr(time, "perf_counter", clock)
    batch = Batch.of([Span(replay.prompts[0], 0, [0], 1)], runner.pool.page_size)
    logits = [runner.run(batch) for _ in range(3)]
    assert now[0] < 0.1 and runner.backend.is_busy()
    ranking = runner.backend.draw(logits[0], Draws.greedy(1), 2)
    assert now[0] == pytest.approx(3, abs=0.1)
    assert replay.outputs[0][0] in ranking.tokens[0]
