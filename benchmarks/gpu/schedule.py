"""Runs each stage in a process of its own, within its part of the time, and sums up how they went."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from benchmarks.gpu.results import Results, Row, read_rows

ROOT = Path(__file__).parents[2]
# The stages in the order that they run, each with its share of the time. What one leaves goes to those after it.
SHARES = {"correctness": 10, "kernels": 5, "modes": 9, "serving": 3, "cores": 4, "split": 6, "several_gpus": 1}
# No stage of a run of 15 minutes takes more than 7.5.
_MAX_SHARE = 0.5


def time_limit_s(remaining: Sequence[str], left_s: float, total_s: float) -> float:
    """For the first of the stages that remain."""
    share = SHARES[remaining[0]] / sum(SHARES[name] for name in remaining)
    return min(share * left_s, _MAX_SHARE * total_s)


def run_stages(stages: Sequence[str], out: Path, total_s: float, is_tiny: bool) -> bool:
    """Goes on past a failure, and returns whether there was none."""
    deadline_s = time.monotonic() + total_s
    summary = []
    has_passed = True
    for index, name in enumerate(stages):
        start_s = time.monotonic()
        limit_s = time_limit_s(stages[index:], max(0, deadline_s - start_s), total_s)
        print(f"Running {name} for at most {limit_s:.0f} s; its log is {out / name}.log", file=sys.stderr, flush=True)
        rows = _run_stage(name, out, limit_s, is_tiny)
        for row in rows:
            # The checks that passed are too many to show. They are in the file.
            if "check" not in row or row["status"] == "failed":
                print(json.dumps(row), flush=True)
        counts = Counter(row["status"] for row in rows if "host" not in row)
        has_passed &= not counts["failed"]
        summary.append(_summary_line(name, counts, time.monotonic() - start_s))
        (out / "summary.txt").write_text("\n".join(summary) + "\n")
    print("", *summary, f"The rows are in {out}.", sep="\n", file=sys.stderr)
    return has_passed


def _run_stage(name: str, out: Path, limit_s: float, is_tiny: bool) -> list[Row]:
    path = out / f"{name}.jsonl"
    path.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as scratch, (out / f"{name}.log").open("w") as log:
        size = "tiny" if is_tiny else "full"
        process = subprocess.Popen(
            [sys.executable, "-u", "-m", "benchmarks.gpu.stages", name, size, path, scratch, str(limit_s)],
            cwd=ROOT,
            env=_environment(scratch, is_tiny),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            process_group=0,
        )
        problem = _wait_for(process, limit_s)
    if problem:
        Results(path, name).write("failed", reason=problem)
    return read_rows(path)


def _environment(scratch: str, is_tiny: bool) -> dict[str, str]:
    # With a cache of its own, `auto` measures afresh and the user's cache stays as it was.
    environment = os.environ | {"SAGUARO_CACHE_DIR": str(Path(scratch, "cache")), "HF_HUB_OFFLINE": "1"}
    if is_tiny:
        return environment | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    return environment | {"TRITON_INTERPRET": "0"}


def _wait_for(process: subprocess.Popen[bytes], limit_s: float) -> str | None:
    """Returns what went wrong, if anything. Afterwards nothing that the process started is left to hold the GPU."""
    try:
        status = process.wait(limit_s)
        return f"its process ended with status {status}; see the log" if status else None
    except subprocess.TimeoutExpired:
        return f"it was stopped at its time limit of {limit_s:.0f} s"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _summary_line(name: str, counts: Counter[str], seconds: float) -> str:
    if counts["failed"]:
        verdict = "FAILED"
    elif counts["ok"]:
        verdict = "passed"
    else:
        verdict = "skipped"
    rows = ", ".join(f"{counts[status]} {status}" for status in ("ok", "failed", "skipped"))
    return f"{name:<13} {verdict:<8} {seconds:4.0f} s   {rows}"
