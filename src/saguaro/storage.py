"""The cache folder. Whatever is in it can be rebuilt, and no file there is ever seen half-written."""

import contextlib
import functools
import hashlib
import logging
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

logger = logging.getLogger(__name__)


def cache_folder(kind: str) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("SAGUARO_CACHE_DIR") or Path(home, "saguaro"), kind)


def cache_path(kind: str, *key: object) -> Path:
    return cache_folder(kind) / hashlib.sha256(repr(key).encode()).hexdigest()[:24]


def keep(path: Path, data: bytes) -> None:
    """Stores a small file. If it cannot, the next start works the content out again."""
    try:
        with written_atomically(path) as file:
            file.write(data)
    except OSError as error:
        _warn_once(path.parent, error.strerror)


@functools.cache
def _warn_once(folder: Path, reason: str | None) -> None:
    logger.warning("Cannot write to %s: %s. The next start will be slower.", folder, reason)


@contextlib.contextmanager
def written_atomically(path: Path) -> Iterator[BinaryIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = None
    # On Linux the file has no name until it is whole, so that even kill -9 leaves nothing.
    with contextlib.suppress(AttributeError, OSError):
        descriptor = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o644)
    writing = _renamed_when_whole(path) if descriptor is None else _linked_when_whole(descriptor, path)
    with writing as file:
        yield file


@contextlib.contextmanager
def _linked_when_whole(descriptor: int, path: Path) -> Iterator[BinaryIO]:
    with open(descriptor, "wb") as file:
        yield file
        file.flush()
        path.unlink(missing_ok=True)
        with contextlib.suppress(FileExistsError):  # another process wrote the same just now
            # Giving a descriptor makes Python call linkat, which can follow the link in /proc.
            os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor, follow_symlinks=True)


@contextlib.contextmanager
def _renamed_when_whole(path: Path) -> Iterator[BinaryIO]:
    for leftover in path.parent.glob(f"{path.name}.*.partial"):
        leftover.unlink(missing_ok=True)
    descriptor, name = tempfile.mkstemp(".partial", f"{path.name}.", path.parent)
    try:
        with open(descriptor, "wb") as file:
            yield file
        os.replace(name, path)
    finally:
        Path(name).unlink(missing_ok=True)
