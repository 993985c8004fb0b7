"""Drafters and planners written against the first release keep working."""

import pytest

from saguaro import LLM, SamplingParams
from tests import tiny

COUNTER, THOROUGH = "tests.released.plugins:Counter", "tests.released.plugins:Thorough"
# Each token is the best of those not yet generated, so the text counts from 10 to 50.
COUNTING = SamplingParams(
    temperature=0, max_tokens=41, logit_bias={10 + i: 100 - 2 * i for i in range(41)}, repetition_penalty=100
)


@pytest.fixture(scope="module")
def flat(tmp_path_factory):
    """A target whose logits are all zero."""
    model = tiny.random_model()
    model.lm_head.weight.zero_()
    return tiny.save(model, tmp_path_factory.mktemp("flat"))


@pytest.mark.parametrize("mode", ["sd", "ssd"])
def test_a_drafter_with_state(flat, mode):
    with LLM(flat, COUNTER, mode=mode, lookahead=3, backup="draft", fan_out=THOROUGH) as llm:
        results = llm.generate([[9], [8] * 20 + [9]], COUNTING)
        wrong = llm.generate([[100] * 90], SamplingParams(seed=1, max_tokens=30, logit_bias={5: 9, 6: 9}))
    assert tiny.ids(results) == [list(range(10, 51))] * 2
    assert [result.stats.accepted_tokens for result in results] == [30, 30]
    assert (results[0].stats.cache_hits >= 9) == (mode == "ssd")
    assert 0 < wrong[0].stats.accepted_tokens < wrong[0].stats.drafted_tokens


@pytest.mark.parametrize("options", [{"lookahead": 3}, {}], ids=["fixed", "automatic"])
def test_a_planner_and_a_backup_beside_a_draft_model(target, draft, plain, options):
    params = SamplingParams(seed=1, max_tokens=60, ignore_eos=True)
    with LLM(target, draft, mode="ssd", fan_out=THOROUGH, backup=COUNTER, **options) as llm:
        [result] = llm.generate("a", params)
    assert tiny.ids([result]) == tiny.ids(plain.generate("a", params))
    assert result.stats.cache_misses > 0
    # The first outcome may come before anything has been planned.
    assert result.stats.cache_hits + result.stats.cache_misses >= result.stats.rounds - 1


@pytest.mark.parametrize("tree_nodes", [None, 7])
@pytest.mark.parametrize("role", ["draft", "backup"])
def test_a_drafter_sees_only_chains_in_an_engine_that_grows_trees(flat, draft, role, tree_nodes):
    with LLM(flat, **{"draft": draft, role: COUNTER}, mode="ssd", tree_nodes=tree_nodes, cache_budget=1) as llm:
        [result] = llm.generate([9], COUNTING)
    assert result.outputs[0].token_ids == list(range(10, 51))
    assert result.stats.accepted_tokens > 0
