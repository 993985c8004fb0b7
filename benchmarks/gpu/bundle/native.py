"""Compiles the extension `_native` by calling the compiler, since CMake is too large for the bundle.

The flags are those of CMakeLists.txt, and a test holds them to it.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FLAGS = ("-std=c++20", "-O3", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-math-errno")
_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512cd", "-mavx512dq", "-mavx512vl")
# For each machine, the instruction sets that kernels.cpp is compiled for, with their headers and flags.
INSTRUCTION_SETS = {
    "x86_64": {
        "portable": ("portable.h", ()),
        "avx2": ("avx2.h", _AVX2),
        "avx512bw": ("avx512.h", _AVX512),
        "avx512": ("avx512.h", (*_AVX512, "-mavx512vnni")),
    },
    "aarch64": {
        "portable": ("portable.h", ()),
        "neon": ("neon.h", ("-march=armv8.2-a+dotprod",)),
    },
}


def check_tools() -> None:
    if shutil.which(_compiler()[0]) is None:
        raise SystemExit(f"there is no compiler {_compiler()[0]!r}; install one for C++20, or name it in CXX")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise SystemExit("Python's headers are missing, which Triton needs too; on Debian they are in python3-dev")


def build(project: Path, nanobind: Path) -> None:
    includes = (sysconfig.get_path("include"), nanobind / "include", nanobind / "ext/robin_map/include")
    # Warnings are for those who change the code, and they see them in the project's own build.
    flags = [*FLAGS, "-w", *(f"-I{folder}" for folder in includes)]
    units = _units(project / "csrc", nanobind)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        objects = [str(Path(folder, f"{index}.o")) for index in range(len(units))]
        commands = [[*flags, *unit, "-c", "-o", own] for unit, own in zip(units, objects, strict=True)]
        list(threads.map(_compile, commands))
        extension = project / f"src/saguaro/ops/_native{sysconfig.get_config_var('EXT_SUFFIX')}"
        _compile(["-shared", "-pthread", *objects, "-o", str(extension)])


def _units(csrc: Path, nanobind: Path) -> list[list[str]]:
    """Each is a source file with the flags that it alone takes."""
    kernels = csrc / "kernels.cpp"
    units = [
        [str(kernels), f'-DSAGUARO_SIMD_HEADER="{header}"', f"-DSAGUARO_TABLE=kernels_{name}", *flags]
        for name, (header, flags) in INSTRUCTION_SETS[platform.machine()].items()
    ]
    units += [[str(source)] for source in sorted(csrc.glob("*.cpp")) if source != kernels]
    units.append([str(nanobind / "src/nb_combined.cpp"), "-DNB_BUILD", "-fno-strict-aliasing"])
    return units


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def _compile(arguments: list[str]) -> None:
    command = [*_compiler(), *arguments]
    if subprocess.run(command).returncode:
        raise SystemExit(f"the compiler failed, with its message above: {shlex.join(command)}")
