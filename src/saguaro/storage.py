"""The cache folder. Whatever is in it can be rebuilt, and no file there is ever seen half-written."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def cache_path(kind: str, *key: object) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = Path(os.environ.get("SAGUARO_CACHE_DIR") or Path(home, "saguaro"))
    return root / kind / hashlib.sha256(repr(key).encode()).hexdigest()[:24]


def write_atomically(path: Path, chunks: Iterable[Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        # On Linux the file has no name until it is whole, so that even kill -9 leaves nothing.
        descriptor = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o644)
    except (AttributeError, OSError):
        _write_and_rename(path, chunks)
        return
    with open(descriptor, "wb") as file:
        file.writelines(chunks)
        file.flush()
        path.unlink(missing_ok=True)
        with contextlib.suppress(FileExistsError):  # another process wrote the same just now
            # Giving a descriptor makes Python call linkat, which can follow the link in /proc.
            os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor, follow_symlinks=True)


def _write_and_rename(path: Path, chunks: Iterable[Any]) -> None:
    for leftover in path.parent.glob(f"{path.name}.*.partial"):
        leftover.unlink(missing_ok=True)
    descriptor, name = tempfile.mkstemp(".partial", f"{path.name}.", path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.writelines(chunks)
        os.replace(name, path)
    finally:
        Path(name).unlink(missing_ok=True)
