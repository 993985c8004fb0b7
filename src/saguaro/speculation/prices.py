"""What rows and draft steps cost, in tokens: those that the engine would otherwise make in the time that they take."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from saguaro.arrays import Doubles, Flags
from saguaro.speculation.messages import Pace
from saguaro.theory.estimates import Curve

# Where a pass gets dearer in steps, a row's price is the best average over up to this many more.
_FURTHER_ROWS = np.arange(1, 9)


class Purchase(NamedTuple):
    bought: Flags
    price: float  # that a further node would have to beat


class Prices:
    def __init__(self, pace: Pace) -> None:
        self.pace = pace
        self.verify_s = Curve(pace.verify_s or {1: 0.0})
        self.draft_s = Curve(pace.draft_s or {1: 0.0})

    def buy_rows(self, chances: Doubles, taken: int) -> Purchase:
        """The nodes whose chances together exceed by most the price of their rows, beside `taken` other nodes."""
        order = (-chances).argsort(kind="stable")
        rows = np.arange(len(chances) + 1 + len(_FURTHER_ROWS)) + self.pace.other_rows + taken
        costs = self.pace.tokens_per_s * self.verify_s(rows)
        profits = -costs[: len(chances) + 1]
        profits[1:] += chances[order].cumsum()
        count = int(profits.argmax())
        bought = np.zeros(len(chances), np.bool_)
        bought[order[:count]] = True
        # A further node takes a new row, or that of the weakest node.
        new_row = float(((costs[count + _FURTHER_ROWS] - costs[count]) / _FURTHER_ROWS).min())
        return Purchase(bought, min(new_row, float(chances[order[count - 1]]) if count else math.inf))

    @cached_property
    def row(self) -> float:
        """A drafted row's, where it is cheapest."""
        return self.buy_rows(np.empty(0), 0).price

    def step(self, rows: int) -> float:
        return self.pace.tokens_per_s * float(self.draft_s(rows))

    def rows_within(self, seconds: float, most: int) -> int:
        """The largest draft step that fits."""
        return int(self.draft_s(np.arange(1, most + 1)).searchsorted(seconds, "right"))
