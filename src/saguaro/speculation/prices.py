"""What a row of a verification and a draft step cost, counted in tokens.

The *price* of some work is its time multiplied by the engine's speed: the tokens that the engine would otherwise have
made meanwhile. A node is worth verifying if its path probability is above the price of its row.
"""

from typing import NamedTuple

import numpy as np

from saguaro.arrays import Doubles, Ints
from saguaro.speculation.config import DraftParams
from saguaro.theory.curves import Curve

# A pass's time may jump at some row and then stay level. So a row's price is the lowest average over the next rows,
# up to this many, and the row at the jump does not bear all of it.
_FURTHER_ROWS = 8


class Purchase(NamedTuple):
    rows: int
    price: float  # that a further node would have to beat


class Prices:
    """Times and prices by the number of rows, for one decision of the policy. The tables are computed on demand."""

    def __init__(self, params: DraftParams, rows: int = 64) -> None:
        self.params = params
        self._fill(rows)

    def verify_s(self, rows: int) -> float:
        self._cover(rows)
        return float(self._verify_s[rows])

    def row(self, taken: int) -> float:
        """The price of one more row, in a verification that has `taken` rows."""
        self._cover(taken)
        return float(self._next_row[taken])

    def rows(self, taken: int, more: Ints) -> Doubles:
        """The price of each of these numbers of further rows."""
        self._cover(taken + int(more.max()))
        prices: Doubles = self._pass_prices[taken + more] - self._pass_prices[taken]
        return prices

    def step_s(self, rows: int) -> float:
        self._cover(rows)
        return float(self._draft_s[rows])

    def step(self, rows: int) -> float:
        """The price of a draft step."""
        return self.params.tokens_per_s * self.step_s(rows)

    def pick(self, rows: int) -> float:
        """The price of a step that only picks tokens from a block drafter's blocks."""
        self._cover(rows)
        return self.params.tokens_per_s * float(self._pick_s[rows])

    def buy_rows(self, path_probs: Doubles, taken: int) -> Purchase:
        """How many nodes are worth verifying, in a pass that has `taken` rows already. `path_probs` are descending."""
        self._cover(taken + len(path_probs))
        # The profit of sending the first n nodes is the tokens that they yield, less the price of the pass.
        profits = -self._pass_prices[taken : taken + len(path_probs) + 1]
        profits[1:] += path_probs.cumsum()
        rows = int(profits.argmax())
        # A further node either takes a new row, or the row of the weakest node.
        price = self.row(taken + rows)
        if rows:
            price = min(price, float(path_probs[rows - 1]))
        return Purchase(rows, price)

    def rows_within(self, seconds: float, most: int) -> int:
        """The rows of the largest draft step that takes no longer than `seconds`."""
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
        self._pass_prices = passes = self.params.tokens_per_s * self._verify_s
        averages = [(passes[more : size + more] - passes[:size]) / more for more in range(1, _FURTHER_ROWS + 1)]
        self._next_row: Doubles = np.min(averages, 0)
