"""Whether a head drafts ahead, or waits for the target's states."""

from statistics import fmean
from types import SimpleNamespace

import pytest

from saguaro.config import Settings
from saguaro.policy.forecast import Costs, Rates, SpeculationConfig, tokens_per_second
from saguaro.policy.policy import Policy
from saguaro.policy.search import AUTOMATIC, search_space_of
from saguaro.rounds import Round, SequenceRound
from saguaro.speculation.config import DraftParams
from saguaro.speculation.messages import Accuracy
from saguaro.theory.curves import Curve
from tests.heads.test_logits import PROMPTS, spied

FREE = search_space_of(Settings("any"), "ssd", reads_states=True)


def budgets(late_share, draft_s, search_space=FREE, rounds=200):
    """Those that the policy chooses, where late choices are right that much less often."""
    policy, found = Policy(Costs(Curve({1: 0.02, 64: 0.022}), Curve({1: draft_s, 64: draft_s}))), []
    for _ in range(rounds):
        policy.decide([SimpleNamespace(tree_config=AUTOMATIC)], search_space)
        found.append(policy.draft_params().budget)
        accuracy = Accuracy(right_when_late=round(10 * late_share), right_when_redone=10) if found[-1] else Accuracy()
        policy.observe(Round(0, 0, 0, 0.02, 0.02, 0, [SequenceRound(0, 4, 2, None, False)], [], accuracy=accuracy))
    return found


@pytest.mark.parametrize(
    ("late_share", "draft_s", "drafts_ahead"),
    [(1.0, 0.001, True), (0.6, 0.001, False), (1.0, 0.0001, False), (0.8, 0.0005, False)],
)
def test_the_acceptance_lost_is_weighed_against_the_wait_saved(late_share, draft_s, drafts_ahead):
    later = budgets(late_share, draft_s, rounds=3000)[2000:]
    assert (fmean(map(bool, later)) > 0.5) == drafts_ahead


@pytest.mark.parametrize(("draft_s", "drafts_ahead"), [(0.0005, False), (0.002, True)])
def test_a_head_starts_with_what_would_pay_at_the_usual_late_share(draft_s, drafts_ahead):
    assert set(map(bool, budgets(0.8, draft_s))) == {drafts_ahead}


@pytest.mark.parametrize(("late_share", "draft_s"), [(0.6, 0.001), (0.8, 0.0005)])
def test_drafting_ahead_is_tried_again_but_seldom(late_share, draft_s):
    assert 0 < fmean(map(bool, budgets(late_share, draft_s, rounds=5000))) < 0.05


def test_the_late_share_is_of_no_account_for_a_draft_that_is_no_head():
    config = SpeculationConfig("ssd", 1, 4, 4, budget=8, backup="draft", backup_steps=4)
    costs = Costs(Curve({1: 0.02}), Curve({1: 0.001}))
    assert tokens_per_second(config, costs, Rates(late_share=0.5)) == tokens_per_second(config, costs, Rates())


def test_a_given_budget_is_always_used():
    assert set(budgets(0.3, 0.001, search_space_of(Settings("any", cache_budget=6), "ssd", reads_states=True))) == {6}


class Waiting(Policy):
    def draft_params(self):
        return DraftParams(budget=0)


@pytest.mark.parametrize("kind", ["eagle3", "dflash"])
def test_a_speculator_that_waits_proposes_what_sd_does(oracle_of, kind):
    def rounds(**options):
        rig, _ = spied(oracle_of(kind), [PROMPTS[:1]], **options)
        return [(one.drafted, one.accepted, one.hit) for round in rig.rounds for one in round.sequences]

    assert rounds(in_turns=False, budget=None, backup="auto", policy=Waiting()) == rounds()


@pytest.mark.parametrize(
    ("kind", "in_turns"),
    [("eagle3", False), ("mtp", False), ("dflash 2", False), ("eagle3", True), ("assistant", True)],
)
def test_the_same_tokens_while_drafting_is_paused_and_resumed_at_random(oracle_of, kind, in_turns):
    prompts = [*PROMPTS, [9], [8, 7]]
    rig, _ = spied(oracle_of(kind), [prompts, prompts], adaptive=True, nodes=6, in_turns=in_turns, pages=24, rows=16)
    outcomes = [one for round in rig.rounds for one in round.sequences]
    assert any(one.accepted for one in outcomes)
    assert any(round.preempted for round in rig.rounds)
