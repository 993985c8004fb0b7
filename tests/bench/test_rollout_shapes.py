"""How deep and wide rollouts go at a GPU's prices, over a stand-in device that takes no time."""

import pytest

pytest.importorskip("triton")

from benchmarks.paper.recording import made_up
from benchmarks.paper.stand_in import DRAFT_STEP, VERIFY, Latency, Replay
from benchmarks.paper.stand_in_gpu import PacedRollouts
from saguaro.config import Settings
from saguaro.launch.drafting import ahead_of, num_candidates_of
from saguaro.policy.search import AUTOMATIC
from saguaro.sampling.state import ResolvedSamplingParams
from saguaro.speculation.config import DraftParams, TreeConfig
from saguaro.speculation.messages import DraftRequest, Open
from tests.speculation.by_hand import propose

REPLAY = Replay([made_up(0, 24)])
TEXT = REPLAY.outputs[0]


def speculator_for(tree_configs):
    settings = Settings("paced")
    drafter = PacedRollouts(REPLAY, Latency(0, 0), num_candidates_of(settings))
    speculator = ahead_of(drafter, settings, REPLAY.vocab, 2048)
    for number, tree_config in enumerate(tree_configs):
        speculator.proposer.open(Open(number, REPLAY.prompts[0], [], ResolvedSamplingParams(key=0), tree_config))
    return speculator


def params_at(tokens_per_s, **others):
    verify_s, draft_s = ({rows: latency(rows) for rows in (1, 2048)} for latency in (VERIFY, DRAFT_STEP))
    return DraftParams(verify_s, draft_s, tokens_per_s=tokens_per_s, acceptance=0.78, **others)


def first_requests(batch):
    return [DraftRequest(number, TEXT[:1], 127, 12) for number in range(batch)]


def test_a_rollout_is_as_deep_as_the_nodes_that_will_be_sent_deserve():
    """Draft rows are nearly free, but at this speed the target's rows are not, and few of a wide beam get one."""
    speculator = speculator_for([AUTOMATIC] * 16)
    propose(speculator, first_requests(16), params_at(1700))
    steps = [step for step in speculator.proposer.take_report().steps if step.kind == "draft"]
    assert 4 <= len(steps) <= 7
    assert max(step.rows for step in steps) <= 6 * 16


def test_a_rollout_ahead_fits_its_time_and_a_hit_gets_it_whoever_the_backup_is():
    speculator = speculator_for([AUTOMATIC])
    proposer = speculator.proposer
    [first] = propose(speculator, first_requests(1), params_at(200, budget=256))
    while proposer.builder.grow_ahead(proposer.primary, 0.019, 256, 2048):
        pass
    steps = [step for step in proposer.take_report().steps if step.kind == "ahead"]
    assert 0.015 < sum(DRAFT_STEP(step.rows) for step in steps) <= 0.019

    nodes = proposer.trees.nodes
    request = DraftRequest(0, proposer.trees.path(nodes.weight.argmax()), 127, 12)
    [second] = propose(speculator, [request], params_at(200, backup="ngram"))
    assert second.hit and not second.from_backup
    assert max(second.depths()) == len(steps) - 1 >= 4
    assert len(first.path_of(TEXT[1:])) >= 2
    # Every node has run, so planning takes no step and leaves out no outcome.
    assert not proposer.take_report().steps


def test_a_chain_stays_a_chain_in_the_beam_of_a_tree():
    speculator = speculator_for([TreeConfig.chain(3), TreeConfig.tree(9, 3)])
    chain, tree = propose(speculator, first_requests(2), params_at(200))
    assert chain.parents == [-1, 0, 1]
    assert chain.tokens == REPLAY.draft[0, 1:4].argmax(1).tolist()
    assert len(tree.tokens) == 9
