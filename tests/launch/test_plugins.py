import pytest

from saguaro import LLM, SaguaroError, SamplingParams

PLUGINS = """
from saguaro.extend import Drafter, Guess, Planner

class Echo(Drafter):
    def guess(self, branches):
        return [Guess(branch.tokens[-1]) for branch in branches]

class Wild(Drafter):
    def guess(self, branches):
        return [Guess(10**6) for branch in branches]

class Nothing(Planner):
    def plan(self, speculation, budget):
        return []
"""
CONSTANT = SamplingParams(logit_bias={5: 100}, max_tokens=41)


@pytest.fixture(autouse=True)
def plugins(tmp_path, monkeypatch):
    (tmp_path / "my_ideas.py").write_text(PLUGINS)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.parametrize("mode", ["sd", "ssd"])
def test_a_drafter(target, mode):
    with LLM(target, "my_ideas:Echo", mode=mode, backup="draft", lookahead=3) as llm:
        assert llm.generate("a", CONSTANT)[0].stats.accepted_tokens == 30


def test_a_planner_and_a_backup(target):
    with LLM(target, "ngram", mode="ssd", fan_out="my_ideas:Nothing", backup="my_ideas:Echo", lookahead=3) as llm:
        stats = llm.generate("a", CONSTANT)[0].stats
    assert (stats.cache_hits, stats.accepted_tokens) == (0, 30)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fan_out": "my_ideas:Echo"}, "must be a subclass of saguaro.extend.Planner"),
        ({"backup": "my_ideas:Absent"}, "cannot load my_ideas:Absent"),
        ({"draft": "__main__:Mine"}, "move the class to a module of its own"),
        ({"draft": "my_ideas:Wild"}, "Wild guessed 1000000"),
        ({"saguaro_c": 0.5}, "only under the coupling 'rejection'"),
    ],
)
def test_mistakes_are_named(target, options, message):
    with pytest.raises(SaguaroError, match=message), LLM(target, **{"draft": "ngram", "mode": "sd"} | options) as llm:
        llm.generate("a", CONSTANT)
