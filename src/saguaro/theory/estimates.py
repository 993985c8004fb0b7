"""Measurements in the form that the formulas take them."""

import bisect
from collections.abc import Mapping


class RunningMean:
    """The mean of about the last `memory` values. The starting value counts as `weight` of them."""

    def __init__(self, value: float, weight: float = 10, memory: float = 200) -> None:
        self.value = value
        self._weight = weight
        self._memory = memory

    def add(self, value: float) -> None:
        self._weight = min(self._weight + 1, self._memory)
        self.value += (value - self.value) / self._weight


class Curve:
    """The time of a pass against its rows: straight between known points, and beyond the last two."""

    def __init__(self, points: Mapping[int, float]) -> None:
        self._rows = sorted(points)
        self._times = [points[rows] for rows in self._rows]

    def __call__(self, rows: float) -> float:
        if len(self._rows) == 1 or rows <= self._rows[0]:
            return self._times[0]
        index = min(bisect.bisect_left(self._rows, rows), len(self._rows) - 1)
        slope = (self._times[index] - self._times[index - 1]) / (self._rows[index] - self._rows[index - 1])
        beyond = rows - self._rows[index]
        return self._times[index] + beyond * (max(0.0, slope) if beyond > 0 else slope)
