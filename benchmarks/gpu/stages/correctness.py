"""The kernels, the graphs and whole passes against the reference ops, with a row for each check.

The other stages replay acceptance, so wrong logits would not slow them down or stop them.
"""

import os
from pathlib import Path

import pytest

from benchmarks.gpu.results import Results, Row
from benchmarks.gpu.sizes import Size
from saguaro.machine.hardware import Hardware

# The kernels go first, since a fault in one explains the failures of whole passes.
_FILES = ("tests/cuda/test_kernels.py", "tests/cuda/timed_passes.py")
# On a GPU these follow, in case the time runs out.
_NEXT = ("tests/cuda/test_self_check.py", "tests/cuda/test_equal_bits.py")
# These say nothing about the device: one runs this benchmark, and the other compiles for GPUs that are absent.
_LEFT_OUT = ("test_benchmark.py", "test_compiling.py")
# Most of the time on a GPU goes to compiling kernels, which processes can share out. Each takes GPU memory.
_MAX_WORKERS = 8
_REASON_LENGTH = 500


class Reporter:
    """A plug-in for pytest that writes a row as each check ends."""

    def __init__(self, results: Results) -> None:
        self._results = results

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._results.write("failed", check=report.nodeid, reason=report.longreprtext[-_REASON_LENGTH:])

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        row: Row = {"check": report.nodeid, "seconds": report.duration, **dict(report.user_properties)}
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            reason = crash.message if crash else report.longreprtext
            self._results.write("failed", **row, reason=reason[:_REASON_LENGTH])
        elif report.skipped:
            self._results.write("skipped", **row, reason=report.longreprtext[-_REASON_LENGTH:])
        elif report.when == "call":
            self._results.write(**row)


def run(size: Size, root: Path, results: Results) -> None:
    others = sorted(str(path) for path in Path("tests/cuda").glob("test_*.py") if path.name not in _LEFT_OUT)
    arguments = [
        *dict.fromkeys([*_FILES, *_NEXT, *others]),
        "-m",
        "not slow",
        "--tb=short",
        f"--basetemp={root / 'checks'}",
    ]
    # Only these plug-ins are loaded, since the host may have others that do not suit this version of pytest.
    arguments += ["--disable-plugin-autoload", "-p", "pytest_timeout", "-p", "xdist.plugin", "-p", "no:cacheprovider"]
    if size.is_tiny:
        # The interpreter is slow. The other files are still imported, which shows that nothing they need is missing.
        arguments += ["-k", " or ".join(Path(name).name for name in _FILES)]
    else:
        cores = Hardware.detect().usable
        workers = min(cores, _MAX_WORKERS)
        arguments += ["--numprocesses", str(workers), "--dist", "worksteal"]
        os.environ["OMP_NUM_THREADS"] = str(cores // workers)
    os.environ["SAGUARO_TEST_DEVICE"] = size.device
    status = pytest.main(arguments, plugins=[Reporter(results)])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        results.write("failed", reason=f"pytest did not run every check: {pytest.ExitCode(status).name}")
