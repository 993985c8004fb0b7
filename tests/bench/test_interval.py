"""The interval beside a ratio, on made-up timings whose true ratio is known."""

import numpy as np
import pytest

from saguaro.bench.race import in_order
from saguaro.bench.report import paired_ratio

TRUTH = 1.1
RACES = 1000


def wandering(rng, steps):
    """A logarithm of speed that varies by about 15%, and stays where it is for a few runs."""
    values = [rng.normal(0, 0.15)]
    for _ in range(steps - 1):
        values.append(0.7 * values[-1] + rng.normal(0, 0.107))
    return np.array(values)


def race_on_a_drifting_machine(rng, turns):
    """Of three contestants, the speeds of the first and the last. Each also feels the machine in a way of its own."""
    steps = 3 * turns
    machine = wandering(rng, steps) + np.linspace(0, rng.normal(0, 0.5), steps)
    own = [wandering(rng, steps) for _ in range(3)]
    speeds = [[], [], []]
    for turn in range(turns):
        prompt = rng.normal(0, 0.3)
        for place, contestant in enumerate(in_order(range(3), turn)):
            now = 3 * turn + place
            speeds[contestant].append(np.exp(prompt + machine[now] + own[contestant][now]))
    return [TRUTH * speed for speed in speeds[0]], speeds[2]


@pytest.mark.parametrize("turns", [6, 8, 24])
def test_the_interval_covers_the_truth_about_as_often_as_it_claims(turns):
    rng = np.random.default_rng(turns)
    intervals = [paired_ratio(*race_on_a_drifting_machine(rng, turns)) for _ in range(RACES)]
    assert 0.92 < np.mean([low <= TRUTH <= high for _, low, high in intervals]) < 0.98


def test_a_machine_that_slows_steadily_favours_nobody():
    speeds = {"first": [], "second": []}
    slowing = iter(0.9 ** np.arange(12))
    for turn in range(6):
        for contestant in in_order(list(speeds), turn):
            speeds[contestant].append(next(slowing))
    assert paired_ratio(*speeds.values())[0] == pytest.approx(1)


def test_runs_are_paired_and_a_few_give_their_range():
    assert paired_ratio([2, 20, 200] * 2, [1, 10, 100] * 2) == pytest.approx((2, 2, 2))
    assert paired_ratio([1, 40], [1, 10]) == pytest.approx((2, 1, 4))
    assert paired_ratio([0, 0], [1, 1]) == (0, None, None)
