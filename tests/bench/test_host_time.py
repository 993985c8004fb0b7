"""The benchmark of the host's time runs. No speed is asserted."""

import json
import sys

import pytest

pytest.importorskip("triton")

from benchmarks.gpu import host_time


def test_every_case_gives_the_recorded_text_and_both_times(target, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["host_time", "--tokenizer", str(target), "--tokens", "12"])
    host_time.main()
    points = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert {point["name"] for point in points} == set(host_time.CASES)
    assert all(point["own_ms"] > 0 and point["launches_ms"] > 0 for point in points)
