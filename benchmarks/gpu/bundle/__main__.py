"""Builds the bundle: a zip file that Python runs, with the working tree, the wheels that it needs and an installer."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
MAX_BYTES = 64 << 20

# All that the stages read. Files that git ignores are left out.
_SOURCES = ("src", "csrc", "benchmarks", "tests", "conftest.py", "pyproject.toml", "LICENSE")
# The stage `correctness` runs pytest, and the installer compiles nanobind.
_TOOLS = ("pytest", "pytest-timeout", "pytest-xdist", "hypothesis", "nanobind")
# The checks write their adapters and quantised checkpoints with these. They come without their dependencies, since
# one is torch and the others are there already.
_ORACLES = ("peft", "accelerate", "compressed-tensors", "loguru")
# The interpreter of Triton 3.6 fails with numpy 2.4.
_NUMPY = "numpy<2.4"
# The wheels may need this version of glibc 2, which Ubuntu 20.04 has.
_GLIBC_MINOR = 31


def requirements() -> list[str]:
    """The host brings torch and Triton."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    wanted = [*project["dependencies"], *extras["server"], *extras["remote"]]
    return [*(line for line in wanted if not re.match(r"torch\b", line)), *_TOOLS, _NUMPY]


def download_wheels(python: str, machine: str, folder: Path) -> list[Path]:
    """At the versions that the tests run with."""
    pins = (ROOT / "requirements-dev.txt").read_text().splitlines()
    constraints = folder / "constraints.txt"
    constraints.write_text("\n".join(line for line in pins if not line.startswith("numpy==")))
    # pip takes each platform's name literally, so every older glibc has to be named too.
    platforms = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, _GLIBC_MINOR + 1))]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", f"--dest={folder}"]
    command += [f"--python-version={python}", *(f"--platform={name}_{machine}" for name in platforms)]
    for wanted in (requirements(), ["--no-deps", *_ORACLES]):
        if subprocess.run([*command, f"--constraint={constraints}", *wanted]).returncode:
            raise SystemExit(f"pip could not fetch the wheels for Python {python} on {machine}; its message is above")
    return sorted(folder.glob("*.whl"))


def source_files() -> list[str]:
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", *_SOURCES]
    listed = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    return [name for name in listed.split("\0") if (ROOT / name).is_file()]


def write_bundle(path: Path, wheels: list[Path], python: str, machine: str) -> None:
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as bundle:
        bundle.write(HERE / "install.py", "__main__.py")
        bundle.write(HERE / "native.py", "native.py")
        bundle.writestr("host.json", json.dumps({"python": python, "machine": machine}))
        for wheel in wheels:
            bundle.write(wheel, f"wheels/{wheel.name}", zipfile.ZIP_STORED)
        for name in source_files():
            bundle.write(ROOT / name, f"project/{name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", choices=("3.11", "3.12", "3.13"), help="the host's (%(default)s)")
    parser.add_argument("--machine", default="x86_64", choices=("x86_64", "aarch64"), help="the host's (%(default)s)")
    parser.add_argument("--out", type=Path, default=ROOT / "dist/saguaro-gpu.pyz", help="the file to write")
    options = parser.parse_args()
    options.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        wheels = download_wheels(options.python, options.machine, Path(folder))
        write_bundle(options.out, wheels, options.python, options.machine)
    size = options.out.stat().st_size
    if size > MAX_BYTES:
        options.out.unlink()
        raise SystemExit(f"the bundle would take {size / 2**20:.1f} MiB, and may take {MAX_BYTES >> 20}")
    print(f"{options.out}: {size / 2**20:.1f} MiB, for Python {options.python} on {options.machine}")


if __name__ == "__main__":
    main()
