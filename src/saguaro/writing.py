"""Writes the files that a user names, so that a full disk never damages what they already hold."""

import contextlib
import logging
import os
import secrets
import shutil
from io import FileIO
from pathlib import Path

from saguaro.errors import OptionError

logger = logging.getLogger(__name__)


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

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = path
        try:
            self._file = FileIO(path, "w")
        except OSError as error:
            raise OptionError(f"cannot write {path}: {error.strerror}") from None

    def write(self, entry: str) -> None:
        if self._file.closed:
            return
        try:
            append_whole(self._file, entry.encode())
        except OSError as error:
            logger.warning("Cannot write %s: %s. It ends here, and the work goes on.", self._path, error.strerror)
            self.close()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # a network file system repeats a failed write's error
            self._file.close()
