"""The folder of converted models: one file for each model, precision and rank, within a limit on their total size."""

import contextlib
import logging
import math
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import xxhash

from saguaro.checkpoints.checkpoint import Checkpoint
from saguaro.checkpoints.precision import Precision
from saguaro.checkpoints.weight_file import Index, WeightFile, Writer
from saguaro.errors import OptionError
from saguaro.models.shard import Shard
from saguaro.storage import cache_path, entries, make_private, written_atomically

logger = logging.getLogger(__name__)

LIMIT_VARIABLE = "SAGUARO_CACHE_LIMIT_GB"
DEFAULT_LIMIT_GB = 100
# A new entry leaves this much of the disk free, or as much as it takes itself if that is less.
_SPARE_BYTES = 4 << 30


class Cached(NamedTuple):
    path: Path
    model: str
    precision: str
    size_bytes: int
    last_used: float


def limit_bytes() -> float:
    given = os.environ.get(LIMIT_VARIABLE) or str(DEFAULT_LIMIT_GB)
    with contextlib.suppress(ValueError):
        if 0 <= (limit_gb := float(given)) <= math.inf:
            return limit_gb * 1e9
    raise OptionError(f"{LIMIT_VARIABLE} must be a number of gigabytes, 0 or more, not {given!r}")


def contents() -> list[Cached]:
    """The least recently used comes first."""
    found = []
    for path in entries("weights"):
        with contextlib.suppress(OSError):  # another process has just removed it
            status = path.stat()
            found.append(Cached(path, *_names(path), status.st_size, status.st_mtime))
    return sorted(found, key=lambda cached: cached.last_used)


def _names(path: Path) -> tuple[str, str]:
    try:
        index = WeightFile(path).index
    except (OSError, ValueError):
        return "(damaged, or from another release)", ""
    return index.model, index.precision


class CacheEntry:
    def __init__(self, checkpoint: Checkpoint, precision: Precision, shard: Shard) -> None:
        self._checkpoint = checkpoint
        self._precision = precision
        self._shard = shard
        # Changed weights keep the path, and so replace their entry.
        self._path = cache_path("weights", checkpoint.identity, precision.of_weights, shard)

    def open(self) -> WeightFile | None:
        """None if the entry is missing, stale or damaged."""
        make_private()
        try:
            file = WeightFile(self._path)
        except (OSError, ValueError):
            return None
        if file.index.source != self._source() or not file.is_intact():
            return None
        with contextlib.suppress(OSError):  # the disk may be read-only
            # This marks it as used. The time is given because the file system's own clock ticks only every few ms.
            now = time.time()
            os.utime(self._path, (now, now))
        return file

    def can_be_kept(self) -> bool:
        return self._path.exists() or not self._obstacle(contents())

    def fill(self, write: Callable[[Writer], object]) -> WeightFile | None:
        """Writes the entry and opens it. None if that fails, as when there is no room even with every other gone."""
        precision = self._precision.of_weights
        if self._shard.size > 1:
            precision += f", rank {self._shard.rank} of {self._shard.size}"
        try:
            self._make_room()
            with written_atomically(self._path) as file:
                writer = Writer(file, Index(self._checkpoint.name, precision, self._source()))
                write(writer)
                writer.finish()
        except OSError as error:
            logger.warning("The converted weights cannot be kept for the next start: %s.", error)
            return None
        return self.open()

    def _make_room(self) -> None:
        """Engines that have a removed file mapped go on undisturbed."""
        with contextlib.suppress(NotADirectoryError):
            self._path.unlink(missing_ok=True)
        others = contents()
        if obstacle := self._obstacle(others):
            raise OSError(obstacle)
        while others and not self._fits_beside(others):
            others.pop(0).path.unlink(missing_ok=True)

    def _fits_beside(self, others: list[Cached]) -> bool:
        is_within_limit = sum(one.size_bytes for one in others) <= limit_bytes() - self._size()
        return is_within_limit and not self._obstacle([])

    def _obstacle(self, removable: list[Cached]) -> str | None:
        """Why the entry would not fit even if those others were removed, or None if it would."""
        size = self._size()
        if size > limit_bytes():
            return f"they take {size / 1e9:.1f} GB, and {LIMIT_VARIABLE} is {limit_bytes() / 1e9:g}"
        folder = next(parent for parent in self._path.absolute().parents if parent.exists())
        free = shutil.disk_usage(folder).free + sum(one.size_bytes for one in removable)
        if size + min(size, _SPARE_BYTES) > free:
            return f"they take {size / 1e9:.1f} GB, and the disk of {folder} has only {free / 1e9:.1f} GB free"
        return None

    def _size(self) -> int:
        return self._precision.weight_bytes(self._checkpoint) // self._shard.size

    def _source(self) -> str:
        """A digest of all that the converted weights were made from. An entry with another digest is stale."""
        shape = self._checkpoint.architecture
        described = repr((self._checkpoint.fingerprint, shape.tensors, shape.layers, shape.tied, shape.scales_by_width))
        return xxhash.xxh3_128_hexdigest(os.fsencode(described))
