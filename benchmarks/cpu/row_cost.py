"""What verifying a chain costs over decoding one token, commit included. The models take turns."""

import argparse
import random
import time
from statistics import median

from saguaro.config import Settings
from saguaro.launch.capacity import Capacity
from saguaro.launch.models import open_target, target_model
from saguaro.machine.hardware import Hardware
from saguaro.machine.placement import ON_CPU, taking_turns


class Decoding:
    def __init__(self, name: str, context: int, room: int) -> None:
        settings = Settings(name)
        model = target_model(settings, open_target(settings), "cpu", {})
        place = taking_turns(settings, Hardware.detect(), ON_CPU).target
        self._runner = model.runner(place, model.pool(Capacity.for_one(context + room)))
        self._table, self._rng = self._runner.pool.table(), random.Random(0)
        self._table.reserve(context + room)
        self.round_s(context, drafted=0)

    def round_s(self, rows: int, drafted: int) -> float:
        """Of the drafted tokens, all but the last are accepted."""
        table, tokens = self._table, self._rng.choices(range(self._runner.vocab), k=rows)
        kept = range(table.length, table.length + rows - bool(drafted))
        start_s = time.perf_counter()
        self._runner.forward([table.span(tokens, drafted + 1, range(-1, drafted - 1))])
        self._runner.commit([(table, [table.slot(position) for position in kept])])
        return time.perf_counter() - start_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--rows", type=int, default=4)
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--turns", type=int, default=40)
    options = parser.parse_args()
    rows = options.rows
    models = [Decoding(name, options.context, options.turns * (rows + 1)) for name in options.models]
    turns = [[(model.round_s(1, 0), model.round_s(rows, rows - 1)) for model in models] for _ in range(options.turns)]
    for name, times in zip(options.models, zip(*turns, strict=True), strict=True):
        one_s, many_s = map(median, zip(*times, strict=True))
        print(f"{name}: 1 row {1e3 * one_s:.1f} ms, {rows} rows {1e3 * many_s:.1f} ms, {many_s / one_s:.2f}x")


if __name__ == "__main__":
    main()
