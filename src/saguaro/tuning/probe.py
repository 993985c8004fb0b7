"""Times passes against their rows on this machine."""

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import msgspec

from saguaro.ops.backend import Draws
from saguaro.policy.forecast import Costs
from saguaro.runtime.runner import Runner
from saguaro.theory.curves import Curve

# Closest together around where a CPU turns from waiting for memory to multiplying. Larger batches
# follow the slope of the last half, so the sizes go on doubling until they are past that turn.
TARGET_ROWS = (1, 2, 4, 6, 8, 10, 12, 16, 32)
DRAFT_ROWS = (1, 4, 16)
MAX_ROWS = 512
_PAST_THE_TURN = 1.5  # times one row's time
_REPEATS = 5
# A large model gets fewer repeats.
_ENOUGH_S = 3.0


class Timing(msgspec.Struct):
    """Seconds by rows."""

    verify_s: dict[int, float]
    draft_s: dict[int, float]

    def costs(self) -> Costs:
        return Costs(Curve(self.verify_s), Curve(self.draft_s))


def measure(target: Runner, draft: Runner | None, together: bool) -> Timing:
    """`together` keeps the other model running meanwhile, since the two share a memory bus."""
    if draft is None:
        return Timing(_time(target, TARGET_ROWS), {1: 1e-5})
    with _busy(draft) if together else contextlib.nullcontext():
        verify_s = _time(target, TARGET_ROWS)
    with _busy(target) if together else contextlib.nullcontext():
        return Timing(verify_s, _time(draft, DRAFT_ROWS))


def _pass(runner: Runner, rows: int) -> float:
    start = time.perf_counter()
    logits = runner.dummy_run(rows)
    runner.backend.draw(logits, Draws.greedy(len(logits)), 1)  # which also waits for a GPU
    return time.perf_counter() - start


def _time(runner: Runner, sizes: Sequence[int]) -> dict[int, float]:
    _pass(runner, sizes[0])
    times = _best_times(runner, sizes)
    while max(times) < MAX_ROWS and times[max(times)] < _PAST_THE_TURN * times[1]:
        times |= _best_times(runner, [2 * max(times)])
    return Curve.never_falling(times).points


def _best_times(runner: Runner, sizes: Sequence[int]) -> dict[int, float]:
    """The best of a few turns, as noise only adds time."""
    turns: list[list[float]] = []
    while len(turns) < _REPEATS and sum(map(sum, turns)) < _ENOUGH_S:
        turns.append([_pass(runner, rows) for rows in sizes])
    return dict(zip(sizes, map(min, zip(*turns, strict=True)), strict=True))


@contextlib.contextmanager
def _busy(runner: Runner) -> Iterator[None]:
    done = threading.Event()

    def run() -> None:
        with runner.backend.own_stream():
            while not done.is_set():
                _pass(runner, 4)

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(run)
        try:
            yield
        finally:
            done.set()
        running.result()
