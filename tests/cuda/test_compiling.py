import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ARCHITECTURES = ("80", "90", "100")


def test_every_kernel_compiles_without_spilling_for_ampere_hopper_and_blackwell(backend):
    if backend.device.type == "cuda":
        pytest.skip("the other tests compile them for this GPU")
    from saguaro.ops import cuda

    sources = "".join(path.read_text() for path in Path(cuda.__file__).parent.glob("*.py"))
    launched = set(re.findall(r"(\w+)\[\(.*\)\]\(", sources))
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    command = [sys.executable, Path(__file__).with_name("compile_for.py")]
    runs = [
        subprocess.Popen([*command, one], env=environment, stdout=subprocess.PIPE, text=True) for one in ARCHITECTURES
    ]
    assert len(launched) == 13
    assert [(set(run.communicate()[0].split()), run.returncode) for run in runs] == [(launched, 0)] * len(ARCHITECTURES)
