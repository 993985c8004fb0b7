"""Measurements in the form that the formulas take them."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

import numpy as np

from saguaro.theory.trees import Numbers

_FAR_ROWS = 1 << 24
_STRETCHES = 1.1 ** np.arange(-7, 8)
# Keeps a curve as it is until the samples speak against it.
_STRETCH_PRIOR = 0.5


class RunningMean:
    """The mean of about the last `memory` values. The starting value counts as `weight` of them."""

    def __init__(self, value: float, weight: float = 10, memory: float = 200) -> None:
        self.value = value
        self._weight = weight
        self._memory = memory

    def add(self, value: float, count: int = 1) -> None:
        """`value` may be the mean of several."""
        self._weight = min(self._weight + count, self._memory)
        self.value += (value - self.value) * min(1, count / self._weight)


class Curve:
    """The time of a pass against its rows: straight between known points, and on from the last at its recent slope."""

    def __init__(self, points: Mapping[int, float]) -> None:
        self.points = dict(sorted(points.items()))
        rows, times = list(self.points), list(self.points.values())
        # The slope of the last half, since two neighbours would show mostly noise.
        middle = max(rows[0], rows[-1] / 2)
        rise = times[-1] - float(np.interp(middle, rows, times))
        slope = max(0.0, rise / (rows[-1] - middle)) if middle < rows[-1] else 0.0
        self._rows = np.array([*rows, rows[-1] + _FAR_ROWS], np.float64)
        self._times = np.array([*times, times[-1] + slope * _FAR_ROWS])

    def __call__(self, rows: Numbers) -> Numbers:
        return np.interp(rows, self._rows, self._times)

    def scaled(self, factor: float) -> "Curve":
        return Curve({rows: factor * seconds for rows, seconds in self.points.items()})

    def stretched_to(self, samples: Sequence[tuple[int, float]]) -> "Curve":
        """This curve, with its rows scaled to fit consecutive samples of (rows, seconds).

        A pass waits for memory up to some number of rows, and multiplies from there on. Where that turn
        lies shifts with the clock rate, the other load on the machine and the length of the context.
        """
        rows, seconds = np.array(samples).T
        errors = np.log(seconds) - np.log(self(rows / _STRETCHES[:, None]))
        # Differences between neighbours leave out the machine's slow drift.
        losses = np.abs(np.diff(errors)).sum(1) + _STRETCH_PRIOR * np.abs(np.log(_STRETCHES))
        stretch = float(_STRETCHES[losses.argmin()])
        sizes = sorted({1, *(round(count * stretch) for count in self.points)})
        return Curve({count: float(self(count / stretch)) for count in sizes})

    @staticmethod
    def never_falling(points: Mapping[int, float]) -> "Curve":
        """Noise only adds time, so a point that is slower than one with more rows takes that one's time."""
        rows = sorted(points, reverse=True)
        return Curve(dict(zip(rows, itertools.accumulate((points[count] for count in rows), min), strict=True)))

    @staticmethod
    def fitted(samples: Iterable[tuple[int, float]]) -> "Curve":
        """From (rows, seconds). Samples of about the same rows make one point, without their slowest tenth."""
        groups: defaultdict[int, list[tuple[float, int]]] = defaultdict(list)
        for rows, seconds in samples:
            groups[round(2 * math.log2(rows))].append((seconds, rows))
        points = {}
        for group in groups.values():
            usual = sorted(group)[: max(1, int(0.9 * len(group)))]
            points[round(fmean([rows for _, rows in usual]))] = fmean([seconds for seconds, _ in usual])
        return Curve.never_falling(points)
