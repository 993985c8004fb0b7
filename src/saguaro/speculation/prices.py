"""What rows and draft steps cost, in tokens: those that the engine would otherwise make in the time that they take."""

from typing import NamedTuple

import numpy as np

from saguaro.arrays import Doubles
from saguaro.speculation.messages import DraftParams
from saguaro.theory.estimates import Curve

# Where a pass gets dearer in steps, a row's price is the best average over up to this many more.
_FURTHER_ROWS = 8


class Purchase(NamedTuple):
    rows: int
    price: float  # that a further node would have to beat


class Prices:
    """Tables by the number of rows, made once for each of the policy's decisions."""

    def __init__(self, params: DraftParams, rows: int = 64) -> None:
        self.params = params
        self._fill(rows)

    def verify_s(self, rows: int) -> float:
        self._cover(rows)
        return float(self._verify_s[rows])

    def row(self, taken: int) -> float:
        """Of one more row, in a pass that has that many."""
        self._cover(taken)
        return float(self._next_row[taken])

    def step_s(self, rows: int) -> float:
        self._cover(rows)
        return float(self._draft_s[rows])

    def step(self, rows: int) -> float:
        return self.params.tokens_per_s * self.step_s(rows)

    def pick(self, rows: int) -> float:
        """Of a step that only picks tokens from blocks."""
        self._cover(rows)
        return self.params.tokens_per_s * float(self._pick_s[rows])

    def buy_rows(self, chances: Doubles, taken: int) -> Purchase:
        """How many of these falling chances to verify, in a pass that has `taken` rows already."""
        self._cover(taken + len(chances))
        profits = -self._passes[taken : taken + len(chances) + 1]
        profits[1:] += chances.cumsum()
        rows = int(profits.argmax())
        # A further node takes a new row, or that of the weakest node.
        price = self.row(taken + rows)
        return Purchase(rows, min(price, float(chances[rows - 1])) if rows else price)

    def rows_within(self, seconds: float, most: int) -> int:
        """The largest draft step that fits."""
        self._cover(most)
        return int(self._draft_s[1 : most + 1].searchsorted(seconds, "right"))

    def _cover(self, rows: int) -> None:
        if rows >= len(self._next_row):
            self._fill(2 * rows)

    def _fill(self, size: int) -> None:
        rows = np.arange(size + _FURTHER_ROWS)
        self._verify_s: Doubles = Curve(self.params.verify_s or {1: 0.0})(rows)
        self._draft_s: Doubles = Curve(self.params.draft_s or {1: 0.0})(rows)
        self._pick_s: Doubles = Curve(self.params.pick_s or {1: 0.0})(rows)
        self._passes = passes = self.params.tokens_per_s * self._verify_s
        averages = [(passes[more : size + more] - passes[:size]) / more for more in range(1, _FURTHER_ROWS + 1)]
        self._next_row: Doubles = np.min(averages, 0)
