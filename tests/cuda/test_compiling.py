import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

# Hopper, Ampere and Blackwell.
ARCHITECTURES = ["90", pytest.param("80", marks=pytest.mark.slow), pytest.param("100", marks=pytest.mark.slow)]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_kernel_compiles_without_spilling(backend, architecture):
    if backend.device.type == "cuda":
        pytest.skip("the other tests compile them for this GPU")
    from saguaro.ops import cuda

    sources = "".join(path.read_text() for path in Path(cuda.__file__).parent.glob("*.py"))
    launched = set(re.findall(r"(\w+)\[\(.*\)\]\(", sources))
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    command = [sys.executable, Path(__file__).with_name("compile_for.py"), architecture]
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    assert len(launched) == 13
    assert set(done.stdout.split()) == launched
