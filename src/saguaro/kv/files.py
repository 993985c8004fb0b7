"""The files of the prompt cache: arrays of bytes under a key, in a private folder of bounded size.

A file is `_MAGIC`, its key, a checksum of the rest, the number of arrays, each array's two sizes, and their bytes.
A thread writes them, and none is ever seen half-written. The least recently used go first.
"""

import contextlib
import logging
import os
import queue
import re
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import xxhash

from saguaro.arrays import Bytes
from saguaro.errors import OptionError
from saguaro.storage import written_atomically

logger = logging.getLogger(__name__)

VERSION = 1
KEY_BYTES = 32
_MAGIC = f"saguaro prompts {VERSION}".encode().ljust(24)
_CHECKSUM_AT = len(_MAGIC) + KEY_BYTES
_BODY_AT = _CHECKSUM_AT + 16
_SUBFOLDER = "saguaro-prompts"
_OWN_NAME = re.compile(r"[0-9a-f]{24}(\.\w{8}\.partial)?")
# With this many files waiting for the disk, the engine waits too.
_MAX_WAITING = 8


class PromptFiles:
    def __init__(self, parent: Path, max_bytes: int) -> None:
        self._folder = private_folder(parent)
        self._max_bytes = max_bytes
        self._waiting: set[bytes] = set()
        self._has_warned = False
        self._work: queue.Queue[Callable[[], object] | None] = queue.Queue(_MAX_WAITING)
        self._work.put(partial(self._make_room, 0))
        self._thread = threading.Thread(target=self._run, name="prompt cache", daemon=True)
        self._thread.start()

    def has(self, key: bytes) -> bool:
        return key in self._waiting or os.path.exists(self._path(key))

    def read(self, key: bytes) -> list[Bytes] | None:
        """A damaged file is a miss, and is removed so that it can be written again."""
        if key in self._waiting:
            self._work.join()
        try:
            data = np.fromfile(self._path(key), np.uint8)
        except OSError:
            return None
        body = data[_BODY_AT:]
        if data[:_BODY_AT].tobytes() != _MAGIC + key + xxhash.xxh3_128_digest(body.data):
            with contextlib.suppress(OSError):
                self._path(key).unlink()
            return None
        count = int(body[:8].view("<i8")[0])
        end = 8 * (1 + 2 * count)
        arrays = []
        for rows, width in body[8:end].view("<i8").reshape(count, 2).tolist():
            start, end = end, end + rows * width
            arrays.append(body[start:end].reshape(rows, width))
        return arrays

    def write(self, key: bytes, arrays: Sequence[Bytes]) -> None:
        self._waiting.add(key)
        self._work.put(partial(self._write, key, arrays))

    def touch(self, keys: Sequence[bytes]) -> None:
        """Marks them as used. The last of them will be the first to go."""
        self._work.put(partial(self._touch, keys))

    def clear(self) -> None:
        self._work.join()
        clear(self._folder.parent)

    def close(self) -> None:
        self._work.put(None)
        self._thread.join()

    def _path(self, key: bytes) -> Path:
        return self._folder / key.hex()[:24]

    def _run(self) -> None:
        while (work := self._work.get()) is not None:
            try:
                work()
            except OSError as error:
                if not self._has_warned:
                    logger.warning("Cannot write to %s: %s. Some prompts are not kept.", self._folder, error.strerror)
                self._has_warned = True
            finally:
                self._work.task_done()

    def _write(self, key: bytes, arrays: Sequence[Bytes]) -> None:
        sizes = np.array([len(arrays), *(size for array in arrays for size in array.shape)], "<i8")
        parts = [sizes.data, *(np.ascontiguousarray(array).data for array in arrays)]
        checksum = xxhash.xxh3_128()
        for part in parts:
            checksum.update(part)
        try:
            if self._make_room(_BODY_AT + sum(part.nbytes for part in parts)):
                with written_atomically(self._path(key)) as file:
                    file.write(_MAGIC + key + checksum.digest())
                    file.writelines(parts)
        finally:
            self._waiting.discard(key)

    def _touch(self, keys: Sequence[bytes]) -> None:
        now_ns = time.time_ns()
        for index, key in enumerate(keys):
            with contextlib.suppress(FileNotFoundError):
                os.utime(self._path(key), ns=(now_ns - 1000 * index,) * 2)

    def _make_room(self, size_bytes: int) -> bool:
        """It looks at the folder each time, since other processes may share it."""
        if size_bytes > self._max_bytes:
            return False
        files = []
        for path in _own_files(self._folder):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                files.append((status.st_mtime_ns, status.st_size, path))
        excess = size_bytes + sum(size for _, size, _ in files) - self._max_bytes
        for _, size, path in sorted(files):
            if excess <= 0:
                break
            path.unlink(missing_ok=True)
            excess -= size
        return True


def private_folder(parent: Path) -> Path:
    folder = parent / _SUBFOLDER
    try:
        parent.mkdir(0o700, parents=True, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
        # Whoever could write there could choose what the model has read.
        if folder.stat().st_uid != os.getuid():
            raise OptionError(f"prompt_cache: {folder} belongs to another user")
        folder.chmod(0o700)
    except OSError as error:
        raise OptionError(f"prompt_cache: cannot use {folder}: {error.strerror}") from None
    return folder


def clear(parent: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        for path in _own_files(parent / _SUBFOLDER):
            path.unlink(missing_ok=True)


def _own_files(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if _OWN_NAME.fullmatch(path.name)]
