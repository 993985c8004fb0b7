"""Shapes, budget, backup and pauses, under injected times."""

import random
from dataclasses import dataclass

import pytest

from saguaro import LLM, SamplingParams
from saguaro.drafters.model import ModelDrafter
from saguaro.drafters.skimming import SkimmingDrafter
from saguaro.extend import Drafter, Guess
from saguaro.extend.adapter import PluginDrafter
from saguaro.kv.pages import PagePool
from saguaro.machine.hardware import Hardware
from saguaro.policy.forecast import Costs
from saguaro.policy.policy import Policy
from saguaro.policy.search import AUTOMATIC
from saguaro.rounds import Round, SequenceRound
from saguaro.sampling.coupling import Sparse
from saguaro.sampling.shared_noise import SharedNoise
from saguaro.sampling.state import ResolvedSamplingParams
from saguaro.speculation.config import DraftParams, SearchSpace, TreeConfig
from saguaro.speculation.inline import InlineSpeculator
from saguaro.speculation.messages import Accuracy, DraftRequest, DraftStep, Open
from saguaro.speculation.proposer import Proposer
from saguaro.theory.curves import Curve
from tests import tiny
from tests.rig import Rig, TableRunner, logits_after

CURVE = Curve({1: 0.1, 4: 0.11, 8: 0.18})
PROBED = Costs(CURVE, Curve({1: 0.005}))


class Scripted(Drafter):
    """Its token leads the only other candidate by the next of these gaps."""

    def __init__(self, gaps, q=None):
        self.gaps, self.q = gaps, q

    def guess(self, branches):
        return [Guess(1, [1, 2], [self.gaps[len(branch.guesses)], 0], self.q) for branch in branches]


def proposal(drafter, tree_config, prices, step_price=0.0):
    """The first, where each further row has the next price, and the last holds from there on."""
    speculator = InlineSpeculator(Proposer(drafter, 8), 99)
    speculator.open(Open(0, [1], [], ResolvedSamplingParams(), tree_config))
    verify_s = {1 + rows: 1 + sum((prices + prices[-1:] * 99)[:rows]) for rows in range(99)}
    params = DraftParams(verify_s, {1: step_price}, tokens_per_s=1.0)
    return speculator.propose([DraftRequest(0, [1], tree_config.nodes, tree_config.depth)], params, 1)[0]


def length(gaps, prices, q=None, fixed=False, step_price=0.0):
    return len(
        proposal(PluginDrafter(Scripted(gaps, q), 9), TreeConfig.chain(len(gaps), fixed), prices, step_price).tokens
    )


def test_lookahead_follows_confidence_and_the_prices_of_rows_and_steps():
    assert length([8] * 6, [0.3]) == 6
    assert length([8] * 6, [0.1, 0.1, 0.1, 1.5]) == 3
    assert length([8, 8, -3, 8, 8, 8], [0.3]) == 2
    assert length([8, 8, -3, 8, 8, 8], [0.01]) == 6
    assert length([8, 8, -3, 8, 8, 8], [0.01], step_price=0.2) == 3
    assert length([8, 8, -3, 8, 8, 8], [0.3], fixed=True) == 6


def test_a_sampled_token_is_sent_however_unsure():
    assert length([8, 8, -3, 8, 8, 8], [0.3], q=Sparse([1], [1.0])) == 3


def test_a_free_shape_is_a_chain_where_rows_are_dear_and_a_tree_where_they_are_cheap():
    def shaped(prices):
        drafter = ModelDrafter(TableRunner(PagePool(999, 4), 3), SharedNoise(), 3, 99)
        return proposal(drafter, AUTOMATIC, prices)

    assert shaped([0.01, 0.01, 0.5]).tokens
    assert (dear := shaped([0.5])).parents == list(range(-1, len(dear.tokens) - 1))
    assert len((cheap := shaped([0.02])).tokens) > 2 * max(cheap.depths())
    assert len(shaped([0.0] * 7 + [2.0]).tokens) == 7


@dataclass(eq=False)
class Running:
    number: int
    tree_config: TreeConfig


def simulate(policy, batch, rounds, accepted):
    """Drafts two tokens wherever it may, at 10 ms a round. Returns the speed as a share of plain decoding's."""
    running = [Running(number, TreeConfig.chain(2)) for number in range(batch)]
    tokens = seconds = 0
    for _ in range(rounds):
        policy.decide(running, SearchSpace("sd"))
        drafting = policy.speculating(running)
        each = [SequenceRound(s.number, 2 * (s in drafting), accepted * (s in drafting), None, False) for s in running]
        proposed = 0.01 * bool(drafting)
        end = proposed + 1.5 * CURVE(batch + 2 * len(drafting))
        round = Round(0, 0, proposed, end, end, 0, each, [])
        policy.observe(round)
        tokens, seconds = tokens + round.tokens, seconds + end
    return tokens / seconds * 1.5 * CURVE(batch) / batch


@pytest.mark.parametrize("batch", [1, 8, 32])
def test_drafting_stops_when_it_loses_and_returns_when_it_wins(batch):
    assert simulate(Policy(PROBED), batch, 100, accepted=0) < 0.9
    policy = Policy(PROBED, may_pause=True)
    assert simulate(policy, batch, 2000, accepted=0) > 0.98
    simulate(policy, batch, 600, accepted=2)
    assert simulate(policy, batch, 50, accepted=2) == pytest.approx(simulate(Policy(PROBED), batch, 50, accepted=2))


def paused_policy():
    policy = Policy(PROBED, may_pause=True)
    while not policy.is_paused:
        simulate(policy, 1, 1, accepted=0)
    return policy


def test_a_pause_counts_down_while_prompts_are_read():
    policy = paused_policy()
    for _ in range(50):
        policy.observe(Round(0, 0, 0, 2.0, 2.0, 256, [], []))
    assert not policy.is_paused


def test_a_paused_draft_leaves_its_rows_to_prompts():
    rig = Rig(rows=32, lookahead=6, policy=paused_policy())  # A prompt gets half of them while another waits.
    for prompt in ([1], [2] * 100):
        rig.add(prompt, SamplingParams(seed=0, max_tokens=9))
    for _ in range(3):
        rig.engine.step()
    assert [round.prefill_rows for round in rig.rounds] == [16, 15, 15]


def test_the_probes_curve_follows_the_machine():
    policy = Policy(PROBED)
    simulate(policy, 1, 50, accepted=1)
    assert policy.draft_params().verify_s == pytest.approx(CURVE.scaled(1.5).points)


def run_ahead(policy, rounds, verify_s, step_s, batch=1, stall_s=0.0):
    """Rounds of ssd at a lookahead of 3, whose steps all finish, however late. Returns each round's params."""
    running, history = [Running(number, TreeConfig.chain(3)) for number in range(batch)], []
    for index in range(rounds):
        policy.decide(running, SearchSpace("ssd"))
        history.append(params := policy.draft_params())
        rows = batch * params.budget
        steps = [DraftStep("plan", batch, -9, step_s(batch) - 9), *[DraftStep("ahead", rows, -9, step_s(rows) - 9)] * 3]
        steps += [DraftStep("draft", 1, -9, stall_s - 9)] * (stall_s > 0)
        each = [SequenceRound(s.number, 3, 2, (index + s.number) % 9 > 0, False) for s in running]
        policy.observe(
            Round(0, 0, 0, verify_s, verify_s, 0, each, steps, accuracy=Accuracy(4, 3), budget=params.budget)
        )
    return history


@pytest.mark.parametrize("verify_s", [0.1, 0.2, 0.4])
def test_the_budget_settles_where_the_work_fits(verify_s):
    def step_s(rows):
        return 0.008 + 0.002 * rows

    for params in run_ahead(Policy(), 200, verify_s, step_s)[50:]:
        assert 0.4 * verify_s < step_s(1) + 3 * step_s(params.budget) <= 0.8 * verify_s


def test_one_stall_does_not_decide_the_backup():
    policy, quick = Policy(), Curve({1: 0.002, 99: 0.01})
    run_ahead(policy, 1, 0.2, quick, batch=2, stall_s=5.0)
    assert {params.backup for params in run_ahead(policy, 60, 0.2, quick, batch=2)[10:]} == {"draft"}
    assert run_ahead(Policy(), 60, 0.2, Curve({1: 0.045}), batch=8)[-1].backup == "ngram"


@pytest.mark.skipif(len(Hardware.detect().cores) < 2, reason="needs a core for the draft")
def test_the_target_has_the_drafts_cores_for_prompts_and_while_nothing_is_drafted(target, draft, plain):
    class Rounds(list):
        observe = list.append

    params = [SamplingParams(seed=1, max_tokens=9, ignore_eos=True, lookahead=lookahead) for lookahead in (3, 0)]
    with LLM(target, draft, mode="ssd", lookahead=3, enable_prefix_caching=False) as llm:
        for own in params:
            tiny.engine_of(llm).observers.append(rounds := Rounds())
            assert tiny.ids(llm.generate([1] * 40, own)) == tiny.ids(plain.generate([1] * 40, own))
            assert rounds[0].had_spare_cores
            assert {round.had_spare_cores for round in rounds[1:]} == {own.lookahead == 0}


@pytest.mark.parametrize(("length", "skipped"), [(1663, 0), (1664, 1024), (2700, 2048)])
def test_the_model_skims_a_long_prompt(length, skipped):
    runner = TableRunner(PagePool(999, 4), 200)
    speculator = InlineSpeculator(Proposer(SkimmingDrafter(runner, SharedNoise(), 200, 99), 200), 9999)
    prompt = random.Random(length).choices(range(200), k=length)
    speculator.open(Open(0, prompt, [], ResolvedSamplingParams(), TreeConfig.chain(1)))
    text = prompt[:128] + prompt[128 + skipped :]
    for verified in (7, 9):
        text.append(verified)
        [token] = speculator.propose([DraftRequest(0, [verified], 1, 1)], DraftParams())[0].tokens
        assert token == logits_after(bytes(text), 200).argmax()
    assert sum(runner.passes) == len(text)
