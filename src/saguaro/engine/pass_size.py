"""How many rows of prompts a pass may have. A new request has to wait for the pass that is under way."""

from saguaro.models.architecture import Architecture
from saguaro.rounds import Round

# A pass that reads prompts should take about this long.
PASS_S = 0.5
# On a CPU, multiplying this many rows by a weight takes long enough to hide the time of reading it from memory.
_ROWS_FOR_A_WEIGHT = 48
# Sizes are multiples of this, which fill the kernels' tiles.
_STEP_ROWS = 16


def min_efficient_rows(architecture: Architecture) -> int:
    """The fewest with which a CPU reads a prompt at about full speed. An expert sees only some of a pass's rows."""
    return _ROWS_FOR_A_WEIGHT * max(1, round(architecture.parameters / architecture.active_parameters))


class PassSize:
    """Follows the time of the last pass, since a row costs more the further it lies in its prompt."""

    def __init__(self, min_rows: int, max_rows: int) -> None:
        self._min_rows, self._max_rows = min(min_rows, max_rows), max_rows
        self.rows = self._min_rows

    def rows_for(self, unread: int) -> int:
        """A few last tokens are not worth a pass of their own."""
        return unread if unread <= self.rows + _STEP_ROWS else self.rows

    def observe(self, round: Round) -> None:
        # The time of a small pass says little about a row's.
        if 2 * round.prefill_rows >= self._min_rows and round.verify_s > 0:
            fitting = int(PASS_S * round.rows / round.verify_s) // _STEP_ROWS * _STEP_ROWS
            self.rows = max(self._min_rows, min(self._max_rows, fitting))
