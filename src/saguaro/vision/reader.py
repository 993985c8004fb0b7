"""Turns images into rows, one image at a time, and remembers them by content.

The tower is loaded for the first image. It runs in a thread of low priority, so sequences that are decoding go on.
"""

import contextlib
import contextvars
import os
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
import xxhash

from saguaro.arrays import Floats
from saguaro.cancellation import checkpoint
from saguaro.checkpoints.checkpoint import Checkpoint
from saguaro.checkpoints.towers import GgufTower
from saguaro.errors import PromptError
from saguaro.kv.pages import MAX_IMAGE_ROWS
from saguaro.vision.family import Layout, Pixels
from saguaro.vision.files import ImageFile
from saguaro.vision.prompt import Placed, PromptImages, Run

if TYPE_CHECKING:
    from saguaro.vision.tower import Tower

# Of the rows that are kept for later prompts. The least recently used go first.
MAX_KEPT_BYTES = 512 << 20
_MAX_KEPT_LAYOUTS = 4096
# Beside a stream the tower then gets about a quarter of the cores, and otherwise all.
_NICENESS = 5

_Result = TypeVar("_Result")


class Located(NamedTuple):
    """An image in a prompt, before its rows are known."""

    file: ImageFile
    layout: Layout
    runs: list[range]

    def moved(self, by: int) -> "Located":
        return self._replace(runs=[range(run.start + by, run.stop + by) for run in self.runs])


class _Rows(NamedTuple):
    features: Floats
    # Of the features themselves, so that prefixes on disk are never taken from another tower or another rounding.
    digest: bytes


class ImageReader:
    def __init__(self, target: Checkpoint, device: str, has_bfloat16: bool) -> None:
        self._target = target
        self._device = device
        self._has_bfloat16 = has_bfloat16
        self._thread = ThreadPoolExecutor(1, "vision", initializer=_give_way)
        self._finding = threading.Lock()
        self._decoding = threading.Semaphore(2)
        self._file: Path | None = None
        self._tower: Tower | None = None
        self._layouts: dict[bytes, Layout] = {}
        self._rows: OrderedDict[bytes, _Rows] = OrderedDict()
        self._rows_lock = threading.Lock()
        self._last_pixels: tuple[bytes, Pixels] | None = None

    def can_see(self) -> bool:
        """For a GGUF model on the hub, this downloads the tower."""
        if not isinstance(self._target.tower, GgufTower):
            return self._target.tower is not None
        with self._finding:
            self._file = self._file or self._target.tower.find()
        return self._file is not None

    @property
    def tower(self) -> "Tower":
        return self._tower or self._in_thread(self._load)

    def check(self, file: ImageFile) -> None:
        """Refuses a damaged image at once, without waiting for the tower."""
        if file.digest not in self._layouts:
            with self._decoding:  # a large one takes hundreds of megabytes
                file.pixels()

    def layout(self, file: ImageFile) -> Layout:
        return self._layouts.get(file.digest) or self._in_thread(lambda: self._process(file)[1])

    def prompt_images(self, tokens: list[int], images: Sequence[Located]) -> PromptImages:
        placed = []
        for file, layout, runs in images:
            rows = self._kept(file) or self._in_thread(partial(self._read, file))
            parts = np.split(rows.features, np.cumsum([len(run) for run in runs])[:-1])
            own = [Run(run.start, run.stop, part) for run, part in zip(runs, parts, strict=True)]
            placed.append(Placed(file.digest + rows.digest, own, layout.columns))
        return PromptImages(tokens, placed, self.tower.rules, self._target.architecture.hidden)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _in_thread(self, work: Callable[[], _Result]) -> _Result:
        """The work stops if its request is abandoned."""
        return self._thread.submit(contextvars.copy_context().run, work).result()

    def _load(self) -> "Tower":
        if self._tower is None:
            from saguaro.vision.tower import Tower

            self._tower = Tower(self._target, self._file, self._device, self._has_bfloat16)
        return self._tower

    def _process(self, file: ImageFile) -> tuple[Pixels, Layout]:
        checkpoint()
        tower, image = self._load(), file.pixels()
        try:
            pixels, layout = tower.process(image)
        except ValueError as error:
            raise PromptError(f"this model cannot take an image of {image.width} by {image.height}: {error}") from None
        longest = max(piece for piece in layout.pieces if isinstance(piece, int))
        if tower.rules.sees_ahead != "nowhere" and longest > MAX_IMAGE_ROWS:
            raise PromptError(f"the processor's settings give an image {longest} tokens; the limit is {MAX_IMAGE_ROWS}")
        if len(self._layouts) >= _MAX_KEPT_LAYOUTS:
            del self._layouts[next(iter(self._layouts))]
        self._layouts[file.digest] = layout
        self._last_pixels = (file.digest, pixels)
        return pixels, layout

    def _kept(self, file: ImageFile) -> _Rows | None:
        with self._rows_lock:
            if file.digest in self._rows:
                self._rows.move_to_end(file.digest)
            return self._rows.get(file.digest)

    def _read(self, file: ImageFile) -> _Rows:
        checkpoint()
        if rows := self._kept(file):  # another request has just read it
            return rows
        last = self._last_pixels
        pixels = last[1] if last and last[0] == file.digest else self._process(file)[0]
        self._last_pixels = None
        features = np.ascontiguousarray(self._load().features(pixels))
        rows = _Rows(features, xxhash.xxh3_128_digest(features.data))
        with self._rows_lock:
            self._rows[file.digest] = rows
            while sum(kept.features.nbytes for kept in self._rows.values()) > MAX_KEPT_BYTES:
                self._rows.popitem(last=False)
        return rows


def _give_way() -> None:
    """Only on Linux does a thread have a priority of its own. The threads that it starts inherit it."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.nice(_NICENESS)
