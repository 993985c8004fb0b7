"""The images of one prompt, as the engine needs them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from saguaro.arrays import Floats
from saguaro.models.rope import Rope


@dataclass(frozen=True)
class Rules:
    """How a family's decoder treats the rows of an image."""

    # The layers in which such a row also sees the later rows of its image.
    sees_ahead: Literal["nowhere", "in windows", "everywhere"] = "nowhere"
    filler_token: int = 0  # that stands for it in any other table
    # With Qwen's rope, a position has three axes: time, row and column. This many of the pairs turn with each.
    axis_pairs: tuple[int, ...] = ()
    rope: Rope | None = None


class Run(NamedTuple):
    """Consecutive positions that belong to one image."""

    start: int
    stop: int
    features: Floats  # [row, the embedding and then what is added after each first layer]


class Placed(NamedTuple):
    digest: bytes
    runs: list[Run]
    columns: int  # of its grid of rows, where positions have three axes


class PromptImages:
    def __init__(self, tokens: list[int], images: Sequence[Placed], rules: Rules, hidden: int) -> None:
        self.rules = rules
        self.runs = [run for image in images for run in image.runs]
        self.extents = [(image.runs[0].start, image.runs[-1].stop) for image in images]
        self.vectors = self.runs[0].features.shape[1] // hidden
        self.angle_pairs = len(rules.rope.frequencies) if rules.rope else 0
        self.cache_keys = list(tokens)
        for image in images:
            for run in image.runs:
                self.cache_keys[run.start : run.stop] = _keys(image.digest, run.stop - run.start)
        self._axes = _axes(len(tokens), images) if rules.rope else np.empty((0, 3), np.int64)

    def affects(self, start: int, stop: int) -> bool:
        """Whether any of these positions needs more than its token."""
        if self.angle_pairs:
            return stop > self.runs[0].start
        return start < self.runs[-1].stop and any(run.start < stop and start < run.stop for run in self.runs)

    def indivisible_at(self, position: int) -> Run | None:
        """The run that a cut before this position would part, if its rows must see each other."""
        if self.rules.sees_ahead == "nowhere":
            return None
        return next((run for run in self.runs if run.start < position < run.stop), None)

    def cos_sin(self, positions: NDArray[np.int32]) -> Floats:
        """Of the positions in the prompt or after it. The pairs take the three axes in turn."""
        rope = self.rules.rope
        assert rope is not None
        last = len(self._axes) - 1
        axes = self._axes[np.minimum(positions, last)] + np.maximum(0, positions - last)[:, None]
        pairs = np.arange(self.angle_pairs)
        axis = np.where(pairs // 3 < np.array(self.rules.axis_pairs)[pairs % 3], pairs % 3, 0)
        angles = (axes[:, axis].astype(np.float32) * np.array(rope.frequencies, np.float32)).astype(np.float64)
        return np.array(np.concatenate([np.cos(angles), np.sin(angles)], 1) * rope.scale, np.float32)


def _keys(digest: bytes, count: int) -> list[int]:
    """Numbers that no token has, since they are negative."""
    numbers = np.frombuffer(hashlib.shake_256(digest).digest(8 * count), np.int64)
    keys: list[int] = (numbers | np.iinfo(np.int64).min).tolist()
    return keys


def _axes(length: int, images: Sequence[Placed]) -> NDArray[np.int64]:
    """An image is a grid at one time, and the text goes on from the largest number in it."""
    axes = np.empty((length, 3), np.int64)
    done = following = 0
    for image in images:
        [(start, stop, _)] = image.runs
        axes[done:start] = following + np.arange(start - done)[:, None]
        row, column = np.divmod(np.arange(stop - start), image.columns)
        axes[start:stop] = following + start - done + np.stack([np.zeros_like(row), row, column], 1)
        done, following = stop, int(axes[start:stop].max()) + 1
    axes[done:] = following + np.arange(length - done)[:, None]
    return axes
