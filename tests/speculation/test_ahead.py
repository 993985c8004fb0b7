"""The speculator of SSD, stepped by hand."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from saguaro.drafters.blind import SilentDrafter
from saguaro.drafters.model import ModelDrafter
from saguaro.drafters.ngram import longest_match
from saguaro.kv.pages import PagePool
from saguaro.launch.drafting import PLANNERS, make_backup
from saguaro.sampling.coupling import Guess
from saguaro.sampling.shared_noise import SharedNoise
from saguaro.sampling.state import Rules
from saguaro.speculation.ahead import AheadSpeculator
from saguaro.speculation.backup import SwitchingBackup
from saguaro.speculation.budget import Budget
from saguaro.speculation.calibration import Acceptance
from saguaro.speculation.messages import Ask, Open, Pace
from saguaro.speculation.planners.geometric import GeometricPlanner
from saguaro.speculation.planners.planner import Outcome, Speculation
from tests.rig import TableRunner, logits_after

VOCAB, K, B = 8, 3, 4


def ranked(history):
    return (-logits_after(bytes(history), VOCAB)).argsort().tolist()


def fresh_draft(history):
    tokens = list(history)
    for _ in range(K):
        tokens.append(ranked(tokens)[0])
    return tokens[-K:]


def start(backup="draft", sequences=1, **options):
    """A speculator with a proposal out for each sequence, and its outcomes planned."""
    runner = TableRunner(PagePool(99, 4), VOCAB)
    drafter = ModelDrafter(runner, SharedNoise(), VOCAB, VOCAB)
    ahead = AheadSpeculator(
        drafter, VOCAB, PLANNERS["uniform"](), make_backup(backup, drafter, VOCAB), Budget(B, B), **options
    )
    for sequence in range(sequences):
        ahead.open(Open(sequence, [1, 2], [], Rules(), K))
    ahead.plan()
    sent = ahead.propose([Ask(sequence, ranked([1, 2])[:1], K) for sequence in range(sequences)], Pace())[0].tokens
    ahead.plan()
    runner.passes.clear()
    return ahead, runner, [1, 2, ranked([1, 2])[0]], sent


@pytest.mark.parametrize("accepted", range(K + 1))
@pytest.mark.parametrize("steps", range(K + 1))
def test_a_hit_finishes_only_its_own_branch_and_keeps_its_kv(steps, accepted):
    ahead, runner, history, sent = start()
    for _ in range(steps):
        ahead.work()
    verified = [*sent[:accepted], ranked(history + sent[:accepted])[accepted < K]]
    [proposal] = ahead.propose([Ask(0, verified, K)], Pace())
    ahead.plan()
    assert (proposal.hit, proposal.tokens) == (True, fresh_draft(history + verified))
    assert runner.passes == [B] * steps + [1] * (K - steps) + [1]


@pytest.mark.parametrize("accepted", range(K + 1))
def test_a_miss_drops_everything_and_drafts_afresh(accepted):
    ahead, runner, history, sent = start()
    ahead.work()
    verified = [*sent[:accepted], ranked(history + sent[:accepted])[-1]]
    [proposal] = ahead.propose([Ask(0, verified, K)], Pace())
    assert (proposal.hit, proposal.tokens) == (False, fresh_draft(history + verified))
    assert runner.passes == [B] + [1] * K


def test_without_interruption_every_branch_is_finished():
    ahead, runner, history, _ = start(interruptible=False)
    ahead.propose([Ask(0, [ranked(history)[1]], K)], Pace())
    assert runner.passes == [B] * K


@pytest.mark.parametrize(("backup", "length"), [("random", K), ("none", 0), ("ngram", 0)])
def test_a_miss_stalls_nobody_under_a_fast_backup(backup, length):
    ahead, runner, history, _ = start(backup, sequences=2)
    while ahead.work():
        pass
    runner.passes.clear()
    hit, miss = ahead.propose([Ask(0, [ranked(history)[1]], K), Ask(1, [ranked(history)[-1]], K)], Pace())
    assert (len(hit.tokens), len(miss.tokens), miss.from_backup, runner.passes) == (K, length, True, [])


def test_the_backup_switches_at_the_critical_batch_size():
    slow, fast = SilentDrafter(), SilentDrafter()
    backup = SwitchingBackup(slow, fast)
    for index in range(3000):
        backup.observe_round(False, 4, hit=index % 10 != 5)
        backup.observe_round(True, 1, hit=index % 10 != 5)
    backup.observe_draft(0.0135)
    critical = math.log(1 + 1 / 0.75 - 4 / (0.75 * 3.7)) / math.log(0.9)
    assert backup.critical_batch_size(0.018) == pytest.approx(critical, rel=0.05)
    assert [backup.choose(batch, 0.018) for batch in (1, 2, 64)] == [slow, fast, fast]
    assert [backup.choose(batch, 0.1) for batch in (8, 10)] == [slow, fast]
    assert backup.choose(1000, 1.0) is slow


def speculation(gaps, from_backup=False):
    """At each position the sent token, 0, leads 19 rivals by that gap."""
    guesses = [Guess(0, range(20), [gap, *(-0.5 * rank for rank in range(19))]) for gap in gaps]
    return Speculation([0] * (len(gaps) - 1), guesses, from_backup, sampled=False)


@pytest.mark.parametrize("name", PLANNERS)
@given(gaps=st.lists(st.floats(0, 30), min_size=1, max_size=7), budget=st.integers(1, 19))
def test_a_planner_spends_its_budget_on_possible_outcomes(name, gaps, budget):
    planner, round = PLANNERS[name](), speculation(gaps)
    outcomes = planner.plan(round, budget)
    assert len(set(outcomes)) == budget == sum(planner.fan_outs(len(gaps) - 1, budget))
    assert all(bonus in round.rivals(k) for k, bonus in outcomes)
    planner.observe(round, Outcome(0, 77))


def test_the_probability_planner_spends_where_the_draft_is_unsure():
    outcomes = PLANNERS["probability"]().plan(speculation([12, 0.1, 12, 12]), 5)
    assert sorted(outcomes) == [(1, 1), (1, 2), (1, 3), (1, 4), (3, 0)]


def test_geometric_rates_are_learned_apart_for_primary_and_backup_rounds():
    planner, rng = GeometricPlanner(), random.Random(0)
    for _ in range(1500):
        for from_backup, acceptance, power in ((False, 0.6, 1.0), (True, 0.1, 0.3)):
            accepted = next(k for k in range(99) if rng.random() > acceptance or k == 4)
            rank = 0 if rng.random() < 0.3 else min(99, int(rng.random() ** (-1 / power)))
            planner.observe(speculation([1] * 5, from_backup), Outcome(accepted, rank + (accepted < 4)))
    found = [value for rates in planner.rates.values() for value in (rates.acceptance, rates.power)]
    assert found == pytest.approx([0.6, 1.0, 0.1, 0.3], rel=0.25)


def test_calibration_corrects_an_overconfident_draft():
    model, rng, guess = Acceptance(), random.Random(0), Guess(0, [0, 1], [4.0, 0.0])
    assert model.chance(guess, 0) > 0.9
    for _ in range(1000):
        model.observe(guess, 0, rng.random() < 0.4)
    assert model.chance(guess, 0) == pytest.approx(0.4, abs=0.08)


@given(st.text("abc", min_size=1, max_size=25))
def test_ngram_finds_the_longest_then_latest_match(text):
    ends = range(2, len(text))
    matches = [(size, end) for end in ends for size in range(2, end + 1) if text[end - size : end] == text[-size:]]
    size, end = max(matches, default=(0, None))
    assert longest_match(text) == (ord(text[end]) if size else -1, size)


@pytest.mark.parametrize("seed", range(8))
def test_the_drafts_cache_does_not_drift_through_rejections_or_into_shared_pages(seed):
    rng, runner = random.Random(seed), TableRunner(PagePool(999, 4, idle_limit=999), VOCAB)
    drafter = ModelDrafter(runner, SharedNoise(), VOCAB, VOCAB)
    ahead = AheadSpeculator(drafter, VOCAB, PLANNERS["uniform"](), make_backup("draft", drafter, VOCAB), Budget(B, B))
    ahead.open(Open(0, history := [1, 2], [], Rules(), K))
    sent = []
    for _ in range(7):
        for _ in range(rng.randrange(4)):
            ahead.work()
        accepted = rng.randint(0, len(sent))
        verified = [*sent[:accepted], rng.choice([t for t in range(VOCAB) if [t] != sent[accepted : accepted + 1]])]
        # Another sequence starts with what was proposed, and must not find the pages that are about to change.
        ahead.open(Open(1, other := history + sent + [0], [], Rules(), K))
        sent = ahead.propose([Ask(0, verified, K)], Pace())[0].tokens
        history = history + verified
        assert sent == fresh_draft(history)
        assert ahead.propose([Ask(1, [3], K)], Pace())[0].tokens == fresh_draft([*other, 3])
        ahead.close(1)
