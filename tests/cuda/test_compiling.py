import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

# Hopper, and then every tile for Ampere, Ada, Hopper and Blackwell.
CASES = [("90", "some"), *(pytest.param(name, "all", marks=pytest.mark.slow) for name in ("80", "89", "90", "120"))]


@pytest.mark.parametrize(("architecture", "tiles"), CASES)
def test_every_kernel_fits_its_shared_memory_and_spills_nothing(backend, architecture, tiles):
    if backend.device.type == "cuda":
        pytest.skip("the other tests compile them for this GPU")
    from saguaro.ops import cuda

    sources = "".join(path.read_text() for path in Path(cuda.__file__).parent.glob("*.py"))
    launched = set(re.findall(r"launcher\.run\(\s*(\w+),", sources))
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    command = [sys.executable, Path(__file__).with_name("compile_for.py"), architecture, tiles]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert set(done.stdout.split()) == launched
