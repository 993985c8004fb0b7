"""The cache folder. Whatever Saguaro keeps there can be rebuilt, is private, and is never seen half-written.

The folder may hold other people's files too. Those are never listed, changed or removed.
"""

import contextlib
import functools
import hashlib
import logging
import os
import re
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

logger = logging.getLogger(__name__)

_NAME = re.compile(r"[0-9a-f]{24}")
_UNFINISHED_NAME = re.compile(r"[0-9a-f]{24}\.\w{8}\.partial")
# Other programs name files by digests too, so an entry is also known by its first and last bytes.
_END_BYTES = 64
_ENDS = {
    "weights": re.compile(rb".*\}\}.{16}[^\0]\0{7}", re.DOTALL),  # the end of the index, then the trailer
    "probes": re.compile(rb'\{"version":\d+,"timing":.*', re.DOTALL),
    "tiles": re.compile(rb'\{"version":\d+,"tile":.*', re.DOTALL),
    "splits": re.compile(rb'\{"version":\d+,"split":.*', re.DOTALL),
    "digests": re.compile(rb"[0-9a-f]{16}"),
}
# Converted weights give away the model, which may be readable by its owner alone.
_FILE_MODE = 0o600
_FOLDER_MODE = 0o700


def cache_folder(kind: str) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("SAGUARO_CACHE_DIR") or Path(home, "saguaro"), kind)


def cache_path(kind: str, *key: object) -> Path:
    return cache_folder(kind) / hashlib.sha256(repr(key).encode()).hexdigest()[:24]


def entries(kind: str) -> list[Path]:
    """The files of this kind that Saguaro wrote, with any that a crash left unfinished."""
    return [path for path in _files(kind) if _is_own(path, kind)]


def all_entries() -> list[Path]:
    return [path for kind in _ENDS for path in entries(kind)]


def make_private() -> None:
    """Takes away other users' access to entries that have it, as those of release 0.1 do."""
    for kind in _ENDS:
        for path in _files(kind):
            with contextlib.suppress(OSError):  # it is gone, or on a read-only disk
                if path.lstat().st_mode & (stat.S_IRWXG | stat.S_IRWXO) and _is_own(path, kind):
                    path.chmod(_FILE_MODE)


def _files(kind: str) -> list[Path]:
    try:
        return list(cache_folder(kind).iterdir())
    except OSError:
        return []


def _is_own(path: Path, kind: str) -> bool:
    try:
        if not stat.S_ISREG(path.lstat().st_mode):
            return False
        if _NAME.fullmatch(path.name):
            return bool(_ENDS[kind].fullmatch(_ends_of(path)))
    except OSError:  # it is another user's, or another process has just removed it
        return False
    return bool(_UNFINISHED_NAME.fullmatch(path.name))


def _ends_of(path: Path) -> bytes:
    """The file without its middle."""
    with open(path, "rb") as file:
        start = file.read(_END_BYTES)
        file.seek(max(len(start), os.fstat(file.fileno()).st_size - _END_BYTES))
        return start + file.read()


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
    path.parent.parent.mkdir(_FOLDER_MODE, parents=True, exist_ok=True)
    path.parent.mkdir(_FOLDER_MODE, exist_ok=True)
    descriptor = None
    # On Linux the file has no name until it is whole, so that even kill -9 leaves nothing.
    with contextlib.suppress(AttributeError, OSError):
        descriptor = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, _FILE_MODE)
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
        if _UNFINISHED_NAME.fullmatch(leftover.name):
            leftover.unlink(missing_ok=True)
    descriptor, name = tempfile.mkstemp(".partial", f"{path.name}.", path.parent)
    try:
        with open(descriptor, "wb") as file:
            yield file
        os.replace(name, path)
    finally:
        Path(name).unlink(missing_ok=True)
