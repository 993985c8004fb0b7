"""Sets up the process, and picks the kernels under test before tests/conftest.py imports them."""

import gc
import importlib.util
import os
import signal
import sys

# A shell starts background jobs with Ctrl-C ignored, and the tests that press it would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The tests run side by side, where the idle threads of torch would spin on each other's cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# The Triton kernels run under the interpreter unless a GPU is asked for. The other tests expect none.
if os.environ.setdefault("SAGUARO_TEST_DEVICE", "cpu") == "cpu":
    os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}

if path := os.environ.get("SAGUARO_TEST_NATIVE"):
    spec = importlib.util.spec_from_file_location("saguaro.ops._native", path)
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


def pytest_collection_finish() -> None:
    """All that the tests import stays until the end, so the garbage collector need not go through it again."""
    gc.freeze()
