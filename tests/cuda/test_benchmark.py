import json
import subprocess
import sys

import pytest


@pytest.mark.slow
def test_the_gpu_benchmark_at_its_tiny_size(backend):
    if backend.device.type == "cuda":
        pytest.skip("the benchmark itself runs these tests")
    done = subprocess.run([sys.executable, "-m", "benchmarks.gpu", "--tiny"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    assert [row["rows"] for row in rows if "share_of_bandwidth" in row] == [1, 8] * 2
    modes = {(row["mode"], row["ranks"]): row for row in rows if "mode" in row}
    assert set(modes) == {("transformers", 1), ("ar", 1), ("sd", 1), ("ssd", 1), ("sd", 2), ("ssd", 2)}
    assert all(row["tokens_per_round"] > 1 for (mode, _), row in modes.items() if mode in ("sd", "ssd"))
    assert modes["ssd", 2]["hit_rate"] > 0
