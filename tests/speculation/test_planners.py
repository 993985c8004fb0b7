"""The planners for chains, and the calibration that the planner for trees rests on."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from saguaro.sampling.coupling import Candidates, Guess
from saguaro.speculation.calibration import Calibration
from saguaro.speculation.planners.chain import Outcome, Speculation
from saguaro.speculation.planners.geometric import GeometricPlanner
from saguaro.speculation.planners.uniform import UniformPlanner


def speculation(gaps, from_backup=False):
    """At each position the sent token, 0, leads 19 rivals by that gap."""
    guesses = [Guess(0, range(20), [gap, *(-0.5 * rank for rank in range(19))]) for gap in gaps]
    return Speculation([0] * (len(gaps) - 1), guesses, from_backup, sampled=False)


@pytest.mark.parametrize("kind", [GeometricPlanner, UniformPlanner])
@given(gaps=st.lists(st.floats(0, 30), min_size=1, max_size=7), budget=st.integers(1, 19))
def test_a_planner_spends_its_budget_on_possible_outcomes(kind, gaps, budget):
    planner, round = kind(), speculation(gaps)
    outcomes = planner.plan(round, budget)
    assert len(set(outcomes)) == budget == sum(planner.fan_outs(len(gaps) - 1, budget))
    assert all(bonus in round.rivals(k) for k, bonus in outcomes)
    planner.observe(round, Outcome(0, 77))


def test_geometric_rates_are_learned_apart_for_primary_and_backup_rounds():
    planner, rng = GeometricPlanner(), random.Random(0)
    for _ in range(1500):
        for from_backup, acceptance, power in ((False, 0.6, 1.0), (True, 0.1, 0.3)):
            accepted = next(k for k in range(99) if rng.random() > acceptance or k == 4)
            rank = 0 if rng.random() < 0.3 else min(99, int(rng.random() ** (-1 / power)))
            planner.observe(speculation([1] * 5, from_backup), Outcome(accepted, rank + (accepted < 4)))
    both = (planner.primary_rates, planner.backup_rates)
    found = [value for rates in both for value in (rates.acceptance, rates.power)]
    assert found == pytest.approx([0.6, 1.0, 0.1, 0.3], rel=0.25)


@pytest.mark.parametrize("tokens", [[0, 1, 2], [0, -1, -1]], ids=["with rivals", "without"])
def test_calibration_corrects_an_overconfident_draft(tokens):
    model, rng, no = Calibration(), random.Random(0), np.array([False])
    scores = np.where(np.array([tokens]) < 0, -np.inf, np.float32([4, 0, -2]))
    guesses = Candidates(np.array([tokens]), scores, np.array([None]))
    assert model.token_probs(guesses, no, False)[0, 0] > 0.9
    for _ in range(1000):
        model.learn(guesses, no, no, np.array([0 if rng.random() < 0.4 else 7]))
    assert model.token_probs(guesses, no, False)[0, 0] == pytest.approx(0.4, abs=0.08)
