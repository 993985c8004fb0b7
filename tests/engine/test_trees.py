"""Token trees: any shape gives plain decoding's tokens, in fewer rounds than a chain."""

from dataclasses import replace

import pytest

from saguaro import LLM, SamplingParams
from saguaro.launch.drafting import PLANNERS
from tests import tiny
from tests.rig import Rig, solo

PROMPTS = [[token] * (1 + 3 * token) for token in range(4)]
SAMPLED = SamplingParams(max_tokens=50, seed=1, frequency_penalty=0.05)


@pytest.mark.parametrize("in_turns", [True, False], ids=["sd", "ssd"])
@pytest.mark.parametrize(("nodes", "depth"), [(1, 1), (5, 1), (2, 6), (7, 4), (15, 5), (63, 6), (255, 32)])
def test_every_shape_gives_the_same_text_and_has_its_size(nodes, depth, in_turns):
    rig = Rig(nodes=nodes, lookahead=depth, in_turns=in_turns, rows=2048)
    assert tiny.ids(rig.generate(PROMPTS, SAMPLED)) == [solo(prompt, SAMPLED) for prompt in PROMPTS]
    assert {one.drafted for one in rig.rounds[1].sequences} == {nodes}
    assert max(one.depth for round in rig.rounds for one in round.sequences) <= depth
    rig.assert_all_free()


@pytest.mark.parametrize("planner", PLANNERS)
def test_a_tree_yields_more_than_a_chain_of_its_depth(planner):
    chain, tree = (Rig(nodes=nodes, lookahead=4, planner=planner).generate(PROMPTS, SAMPLED) for nodes in (None, 15))
    assert sum(result.stats.rounds for result in tree) < 0.85 * sum(result.stats.rounds for result in chain)
    assert all(result.stats.cache_hits for result in tree)


def test_pages_that_a_tree_was_committed_to_are_shared_whole():
    rig, params = Rig(nodes=15, lookahead=5), replace(SAMPLED, frequency_penalty=0, max_tokens=28)
    longer = PROMPTS[0] + tiny.ids(rig.generate(PROMPTS[:1], params))[0]
    [result] = rig.generate([longer], params)
    assert result.num_cached_tokens >= 24
    assert result.outputs[0].token_ids == solo(longer, params)


@pytest.mark.parametrize("mode", ["sd", "ssd"])
def test_a_size_without_a_depth_and_a_requests_own_depth(target, draft, plain, mode):
    class Rounds(list):
        def observe(self, round):
            self.extend(round.sequences)

    params = SamplingParams(seed=2, max_tokens=40, ignore_eos=True)
    with LLM(target, draft, mode=mode, tree_nodes=6, backup="draft") as llm:
        for lookahead in (None, 2):
            tiny.engine_of(llm).observers.append(rounds := Rounds())
            own = replace(params, lookahead=lookahead)
            assert tiny.ids(llm.generate("a", own)) == tiny.ids(plain.generate("a", own))
            assert {one.drafted for one in rounds[:-1]} == {6}
            assert max(one.depth for one in rounds) <= (lookahead or 6)
