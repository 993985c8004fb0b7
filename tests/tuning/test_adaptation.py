"""Lookahead, budget and pauses, under injected times."""

from types import SimpleNamespace

import pytest

from saguaro.drafters.drafter import Drafter
from saguaro.drafters.model import ModelDrafter
from saguaro.drafters.shortcut import ShortcutDrafter
from saguaro.engine.pacing import Pacer
from saguaro.engine.record import Round, SequenceRound
from saguaro.kv.pages import PagePool
from saguaro.sampling.coupling import Guess, Sparse
from saguaro.sampling.shared_noise import SharedNoise
from saguaro.sampling.state import Rules
from saguaro.speculation.budget import Budget
from saguaro.speculation.inline import InlineSpeculator
from saguaro.speculation.messages import Ask, Open, Pace
from saguaro.theory.estimates import Curve
from tests.rig import TableRunner, logits_after

CURVE = Curve({1: 0.1, 4: 0.11, 8: 0.18})


class Scripted(Drafter):
    """Its token leads the only rival by the next of these gaps."""

    def __init__(self, gaps, q=None):
        self.gaps, self.q = gaps, q

    def guess(self, branches):
        return [Guess(1, [1, 2], [self.gaps[len(branch.guesses)], 0], self.q) for branch in branches]


def length(gaps, prices, q=None, adaptive=True):
    speculator = InlineSpeculator(Scripted(gaps, q), 9, 99)
    speculator.open(Open(0, [1], [], Rules(), len(gaps), adaptive))
    return len(speculator.propose([Ask(0, [1], len(gaps))], Pace(row_prices=prices))[0].tokens)


def test_lookahead_follows_confidence_and_the_price_of_a_row():
    assert length([8] * 6, [0.3]) == 6
    assert length([8] * 6, [0.1, 0.1, 0.1, 1.5]) == 3
    assert length([8, 8, -3, 8, 8, 8], [0.3]) == 2
    assert length([8, 8, -3, 8, 8, 8], [0.01]) == 6
    assert length([8, 8, -3, 8, 8, 8], [0.3], adaptive=False) == 6


def test_a_sampled_token_is_sent_however_unsure():
    assert length([8, 8, -3, 8, 8, 8], [0.3], q=Sparse([1], [1.0])) == 3


def test_the_budget_settles_where_the_work_fits():
    for fits in (3, 15):
        budget = Budget(2, 24)
        sizes = []
        for _ in range(100):
            budget.observe(budget.outcomes <= fits, budget.outcomes > fits)
            sizes.append(budget.outcomes)
        assert 0.8 * fits <= min(sizes[50:]) <= max(sizes[50:]) <= fits + 1


def simulate(pacer, batch, rounds, accepted):
    """Drafts two tokens wherever it may, at 10 ms a round. Returns the speed as a share of plain decoding's."""
    running = [SimpleNamespace(lookahead=2, number=number) for number in range(batch)]
    tokens = seconds = 0
    for _ in range(rounds):
        drafting = pacer.speculating(running)
        each = [SequenceRound(s.number, 2 * (s in drafting), accepted * (s in drafting), None, False) for s in running]
        proposed = 0.01 * bool(drafting)
        end = proposed + 1.5 * CURVE(batch + 2 * len(drafting))
        round = Round(0, 0, proposed, end, end, 0, each, [])
        pacer.observe(round)
        tokens, seconds = tokens + round.tokens, seconds + end
    return tokens / seconds * 1.5 * CURVE(batch) / batch


@pytest.mark.parametrize("batch", [1, 8, 32])
def test_drafting_stops_when_it_loses_and_returns_when_it_wins(batch):
    assert simulate(Pacer(CURVE), batch, 100, accepted=0) < 0.9
    pacer = Pacer(CURVE, may_pause=True)
    assert simulate(pacer, batch, 2000, accepted=0) > 0.98
    simulate(pacer, batch, 600, accepted=2)
    assert simulate(pacer, batch, 50, accepted=2) == pytest.approx(simulate(Pacer(CURVE), batch, 50, accepted=2))


def test_rows_cost_more_once_the_multipliers_are_busy():
    pacer = Pacer(CURVE)
    simulate(pacer, 1, 50, accepted=1)
    pace = pacer.pace(1)
    assert pace.verify_s == pytest.approx(1.5 * CURVE(3))
    assert pace.row_prices[0] < 0.1 < 0.25 < pace.row_prices[4] < pacer.pace(16).row_prices[0]


def test_the_model_rests_while_the_text_repeats():
    runner = TableRunner(PagePool(99, 4), 8)
    speculator = InlineSpeculator(ShortcutDrafter(ModelDrafter(runner, SharedNoise(), 8, 8)), 8, 99)
    speculator.open(Open(0, [1, 2, 3] * 3, [], Rules(), 4))
    assert speculator.propose([Ask(0, [1], 4)], Pace())[0].tokens == [2, 3, 1, 2]
    assert runner.passes == []
    [token] = speculator.propose([Ask(0, [2, 3, 7], 1)], Pace())[0].tokens
    assert (token, runner.passes) == (logits_after(bytes([1, 2, 3] * 4 + [7]), 8).argmax(), [13])
