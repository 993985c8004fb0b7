"""The process of one stage, as schedule.py starts it."""

import importlib
import platform
import sys
from importlib.metadata import version
from pathlib import Path

from benchmarks.gpu.results import Results, Row
from benchmarks.gpu.sizes import FULL, TINY


def describe_host() -> Row:
    import torch

    from saguaro.machine.hardware import Hardware, cpu_name

    return {
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
        "cpu": cpu_name(),
        "cores": Hardware.detect().usable,
        "python": platform.python_version(),
        **{package: version(package) for package in ("torch", "triton", "transformers", "numpy")},
    }


def main() -> None:
    name, size_name, path, scratch, limit_s = sys.argv[1:]
    results = Results(Path(path), name, float(limit_s))
    results.write(host=describe_host(), size=size_name, weights="random")
    stage = importlib.import_module(f"benchmarks.gpu.stages.{name}")
    stage.run(TINY if size_name == "tiny" else FULL, Path(scratch), results)


if __name__ == "__main__":
    main()
