"""Writes the files that a user names, so that neither a slip nor a full disk damages what they already hold."""

import contextlib
import errno
import fcntl
import logging
import os
import re
import secrets
import shutil
from io import FileIO
from pathlib import Path

from saguaro.errors import OptionError

logger = logging.getLogger(__name__)

# Enough of a file's start to tell its kind.
_OPENING_BYTES = 256


def check_distinct(paths: dict[str, str | os.PathLike[str] | None]) -> None:
    """Refuses two roles for one file, however it is spelt. The keys name the roles. A device may have several."""
    roles: dict[object, str] = {}
    for role, path in paths.items():
        if path is None or (os.path.exists(path) and not os.path.isfile(path)):
            continue
        identity = _identity(os.stat(path)) if os.path.exists(path) else os.path.realpath(path)
        if identity in roles:
            raise OptionError(f"{roles[identity]} and {role} are the same file, {path}; give each its own")
        roles[identity] = role


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def open_alone(path: str | os.PathLike[str]) -> FileIO:
    """Opens an ordinary file to read it and add to it, and keeps other runs out until it is closed."""
    try:
        file = FileIO(path, "a+")
    except OSError as error:
        raise OptionError(f"cannot write {path}: {error.strerror}") from None
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The run that held the lock may have put a new file in this one's place.
        is_taken = _identity(os.fstat(file.fileno())) != _identity(os.stat(path))
    except BlockingIOError:
        is_taken = True
    except OSError:  # this file system has no locks
        is_taken = False
    if is_taken:
        file.close()
        raise OptionError(f"another run is writing {path}")
    file.seek(0)
    return file


def append_whole(file: FileIO, data: bytes) -> None:
    """Adds all of `data`, or raises OSError and leaves none of it."""
    size = os.fstat(file.fileno()).st_size
    unwritten = memoryview(data)
    try:
        while unwritten:
            unwritten = unwritten[file.write(unwritten) :]
    except OSError:
        with contextlib.suppress(OSError):  # a pipe or a device cannot take anything back
            file.truncate(size)
        raise


def replace_whole(path: Path, data: bytes) -> None:
    """Gives the file this content, or raises OSError and leaves it as it was."""
    if path.exists() and not os.access(path, os.W_OK):  # a rename would not ask
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    spare = path.with_name(f".saguaro-{secrets.token_hex(4)}.partial")
    try:
        with open(spare, "xb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(path, spare)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())  # some file systems only now find that they are full
        os.replace(spare, path)
    finally:
        spare.unlink(missing_ok=True)


class Journal:
    """A record kept beside the real work, such as a trace. If a write fails, it ends there and the work goes on."""

    def __init__(self, path: str | os.PathLike[str], kind: str, opening: re.Pattern[bytes]) -> None:
        """The first entry replaces an earlier record of this `kind`, known by its `opening`, and no other file."""
        self._path = path
        self._holds_earlier_record = False
        if os.path.exists(path) and not os.path.isfile(path):
            self._file = _open_stream(path)
            return
        self._file = open_alone(path)
        start = self._file.read(_OPENING_BYTES)
        if start and not opening.match(start):
            self.close()
            raise OptionError(f"{path} exists, and is no {kind} of Saguaro's; give another name, or delete it first")
        self._holds_earlier_record = bool(start)

    def write(self, entry: str) -> None:
        if self._file.closed:
            return
        try:
            if self._holds_earlier_record:
                self._file.truncate(0)
                self._holds_earlier_record = False
            append_whole(self._file, entry.encode())
        except OSError as error:
            logger.warning("Cannot write %s: %s. It ends here, and the work goes on.", self._path, error.strerror)
            self.close()

    def close(self) -> None:
        if self._file.closed:
            return
        with contextlib.suppress(OSError):  # a forked process would otherwise keep the lock
            fcntl.flock(self._file, fcntl.LOCK_UN)
        with contextlib.suppress(OSError):  # a network file system repeats a failed write's error
            self._file.close()


def _open_stream(path: str | os.PathLike[str]) -> FileIO:
    """A pipe or a terminal holds nothing that could be lost. A disk does."""
    if Path(path).is_block_device():
        raise OptionError(f"cannot write {path}: it is a disk")
    try:
        return FileIO(path, "a")
    except OSError as error:
        raise OptionError(f"cannot write {path}: {error.strerror}") from None
