"""The GPU benchmark and its bundle. check-bundle runs both together, on a host that has only torch and Triton."""

import os
import re
import subprocess
import sys
import textwrap
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.gpu.bundle import native
from benchmarks.gpu.bundle.__main__ import write_bundle
from benchmarks.gpu.results import VERSION, Results, read_rows
from benchmarks.gpu.schedule import SHARES, time_limit_s
from benchmarks.gpu.sizes import TINY
from benchmarks.gpu.stages.cores import core_counts

ROOT = Path(__file__).parents[2]

# Python imports sitecustomize as it starts. This one gives the gate GELU's slope in place of SiLU's.
WRONG_GATE = """
from saguaro.ops.cuda.arithmetic import Curve

right = Curve.of
Curve.of = lambda rule: right(rule._replace(slope=1.702))
"""


def benchmark(*arguments, **environment):
    command = [sys.executable, "-m", "benchmarks.gpu", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)


def measured(out, stage):
    return [row for row in read_rows(out / f"{stage}.jsonl") if row["status"] == "ok" and "host" not in row]


@pytest.mark.slow
@pytest.mark.timeout(960)
def test_every_stage_at_its_tiny_size(backend, tmp_path):
    done = benchmark("--tiny", "--out", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    checks = " ".join(row["check"] for row in measured(tmp_path, "correctness"))
    assert all(name in checks for name in ("test_kernels.py", "test_every_graph", "test_a_family"))

    kernels = measured(tmp_path, "kernels")
    assert [row["rows"] for row in kernels if "against_one_row" in row] == [1, 8, 16]
    assert sum("against_cublas" in row for row in kernels) == 4
    assert len({row["kernel"] for row in kernels if "kernel" in row}) == 5

    modes = measured(tmp_path, "modes")
    ours = {(row["mode"], row["sampling"], row["quantization"]) for row in modes if row["engine"] == "saguaro"}
    assert ours >= {("ar", "greedy", "none"), ("ssd", "sampled", "none"), ("auto", "greedy", "none")}
    assert ours >= {("sd", "greedy", "int8"), ("ssd", "greedy", "int4")}
    assert [row["is_compiled"] for row in modes if row["engine"] == "transformers"] == [True]

    for stage in ("modes", "serving", "cores", "split", "several_gpus"):
        drafted = [row for row in measured(tmp_path, stage) if row["mode"] in ("sd", "ssd")]
        assert {row["mode"] for row in drafted} == {"sd", "ssd"}
        assert all(row["tokens_per_round"] > 1 for row in drafted)
        assert all(row["weights"] == "random" and "replayed" in row["acceptance"] for row in drafted)
        assert any(row["hit_rate"] > 0 for row in drafted)


@pytest.mark.slow
def test_a_wrong_kernel_fails_the_first_stage_and_the_run_goes_on(backend, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WRONG_GATE)
    done = benchmark("--tiny", "--out", tmp_path, "cores", "correctness", PYTHONPATH=str(tmp_path))
    assert done.returncode == 1
    assert re.search(r"correctness +FAILED.*\ncores +passed", done.stderr), done.stderr
    rows = read_rows(tmp_path / "correctness.jsonl")
    failed = " ".join(row["check"] for row in rows if row["status"] == "failed")
    assert "test_add_norm_and_gate" in failed
    assert "test_a_family_with_trees_and_padding" in failed
    assert "test_the_weight_only_product" not in failed


def test_the_replay_gives_ssd_no_more_tokens_a_round_than_sd_for_a_fixed_chain(tmp_path, monkeypatch):
    """A text that n-grams could foretell would make every miss better than a hit."""
    pytest.importorskip("triton")
    from benchmarks.gpu.engines import settings_for, time_decoding

    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    size = replace(TINY, dtype="float32", tokens=400, lookahead=5)
    settings = replace(settings_for(size.cpu_pair, size, tmp_path), backend="auto", backup="ngram")
    [sd], [ssd] = (time_decoding(replace(settings, mode=mode), size, {}) for mode in ("sd", "ssd"))
    assert 0 < ssd["hit_rate"] < 0.9
    assert 1 < ssd["tokens_per_round"] <= sd["tokens_per_round"]


def test_a_stage_is_stopped_at_its_limit_with_what_it_started(tmp_path):
    hang = f"""
        import subprocess, sys, time
        if "benchmarks.gpu.stages" in sys.orig_argv:
            subprocess.Popen(["sh", "-c", "sleep 1; touch {tmp_path}/survived"])
            time.sleep(60)
    """
    (tmp_path / "sitecustomize.py").write_text(textwrap.dedent(hang))
    done = benchmark("--tiny", "--out", tmp_path, "--minutes", 0.02, "kernels", "cores", PYTHONPATH=str(tmp_path))
    assert done.returncode == 1
    for stage in ("kernels", "cores"):
        [row] = read_rows(tmp_path / f"{stage}.jsonl")
        assert row["status"] == "failed" and "time limit" in row["reason"]
    subprocess.run(["sleep", "1"])
    assert not (tmp_path / "survived").exists()


def test_stages_that_take_all_their_time_keep_within_the_limits():
    for stages in (list(SHARES), ["modes"], ["correctness", "several_gpus"]):
        left_s = 900
        for index in range(len(stages)):
            limit_s = time_limit_s(stages[index:], left_s, 900)
            assert 0 < limit_s < 480
            left_s -= limit_s
        assert left_s > -1e-6


def test_a_part_that_fails_keeps_its_rows_and_the_next_one_runs(tmp_path):
    def failing():
        yield {"ms": 1.23456}
        raise ValueError("broken")

    results = Results(tmp_path / "rows.jsonl", "kernels")
    results.record(failing, model="first")
    results.record(lambda: [{"ms": float("nan")}], model="second")
    common = {"version": VERSION, "stage": "kernels"}
    assert read_rows(tmp_path / "rows.jsonl") == [
        common | {"status": "ok", "model": "first", "ms": 1.235},
        common | {"status": "failed", "model": "first", "reason": "ValueError: broken"},
        common | {"status": "ok", "model": "second", "ms": None},
    ]


def test_a_part_is_not_begun_when_the_time_is_over(tmp_path):
    Results(tmp_path / "rows.jsonl", "modes", limit_s=-1).record(lambda: [{"ms": 1}], mode="sd")
    [row] = read_rows(tmp_path / "rows.jsonl")
    assert (row["status"], row["mode"]) == ("skipped", "sd")


@pytest.mark.parametrize(("usable", "counts"), [(1, []), (2, [2]), (6, [6, 4, 2]), (64, [16, 8, 4, 2])])
def test_the_cores_that_are_timed(usable, counts):
    assert core_counts(usable) == counts


@pytest.mark.parametrize(("arguments", "said"), [(["mode"], "no stage 'mode'"), (["--minutes", 0], "above 0")])
def test_bad_arguments_are_refused(arguments, said):
    done = benchmark(*arguments)
    assert done.returncode == 2 and said in done.stderr


def test_the_bundle_compiles_as_cmake_does():
    cmake = re.sub(r"#.*", "", (ROOT / "CMakeLists.txt").read_text())
    sets = {name: own for machine in native.INSTRUCTION_SETS.values() for name, own in machine.items()}
    headers = {name: header for name, (header, _) in sets.items()}
    assert headers == dict(re.findall(r"add_kernels\((\w+) (\w+\.h)", cmake))
    flags = {*native.FLAGS, *(flag for _, own in sets.values() for flag in own)}
    # CMake adds these two by itself.
    assert {flag for flag in flags if flag[1] in "fm"} - {"-fPIC", "-fvisibility=hidden"} == set(
        re.findall(r"[ (](-[fm][^\s)]+)", cmake)
    )


def test_a_bundle_for_another_python_says_how_to_build_the_right_one(tmp_path):
    bundle = tmp_path / "bundle.pyz"
    write_bundle(bundle, [], "3.99", "x86_64")
    assert "project/benchmarks/gpu/pattern.json" in zipfile.ZipFile(bundle).namelist()
    done = subprocess.run([sys.executable, bundle], capture_output=True, text=True)
    assert done.returncode == 1
    assert f"make bundle BUNDLE_PYTHON=3.{sys.version_info.minor}" in done.stderr
    assert list(tmp_path.iterdir()) == [bundle]
