"""What runs when Python is given the bundle: it unpacks the bundle once, and hands its arguments to the benchmark.

It needs only the standard library, and changes none of the host's packages. The bundle's own go to a folder beside it,
which is first on the path of this run alone.
"""

import hashlib
import importlib.util
import io
import json
import os
import platform
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

import native  # the bundle has this at its top


def check_host(bundle: zipfile.ZipFile) -> None:
    wanted = json.loads(bundle.read("host.json"))
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    if (python, platform.machine()) != (wanted["python"], wanted["machine"]):
        raise SystemExit(
            f"this bundle is for Python {wanted['python']} on {wanted['machine']}; build one for this host with "
            f"make bundle BUNDLE_PYTHON={python} BUNDLE_MACHINE={platform.machine()}"
        )
    for package in ("torch", "triton"):
        if importlib.util.find_spec(package) is None:
            raise SystemExit(f"{sys.executable} has no {package}, which the bundle does not carry")
    native.check_tools()


def install(bundle: zipfile.ZipFile, home: Path) -> None:
    """The folder gets its name last, so an installation that was cut short is never taken for a whole one."""
    print(f"Installing into {home}. Compiling takes about a minute.", file=sys.stderr, flush=True)
    partial = Path(tempfile.mkdtemp(prefix=f"{home.name}-partial-", dir=home.parent))
    try:
        for name in bundle.namelist():
            if name.startswith("wheels/"):
                with zipfile.ZipFile(io.BytesIO(bundle.read(name))) as wheel:
                    wheel.extractall(partial / "packages")
            elif name.startswith("project/"):
                bundle.extract(name, partial)
        native.build(partial / "project", partial / "packages/nanobind")
        partial.rename(home)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def main() -> None:
    path = Path(sys.argv[0]).resolve()
    # Another bundle of the same name gets another folder.
    digest = hashlib.sha256(path.read_bytes()).hexdigest()[:8]
    home = path.with_name(f"{path.stem}-{digest}")
    with zipfile.ZipFile(path) as bundle:
        check_host(bundle)
        if not home.exists():
            try:
                install(bundle, home)
            except OSError as error:
                raise SystemExit(f"cannot install beside {path}: {error}") from None
    ours = [str(home / name) for name in ("project", "project/src", "packages")]
    if hosts := os.environ.get("PYTHONPATH"):
        ours.append(hosts)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(ours)}
    # -P keeps the current folder off the path, in case it is another checkout.
    os.execve(sys.executable, [sys.executable, "-P", "-m", "benchmarks.gpu", *sys.argv[1:]], environment)


if __name__ == "__main__":
    main()
