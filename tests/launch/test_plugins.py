import pytest

from saguaro import LLM, SaguaroError, SamplingParams

PLUGINS = """
import numpy as np
from saguaro.extend import Drafter, Guess, Planner

class NumpyEcho(Drafter):
    def guess(self, branches):
        return [Guess(np.int64(b.tokens[-1]), np.array([5, 6], np.int32), np.float16([1, 0])) for b in branches]

    def held_pages(self):
        return np.int64(0)

class NumpyPlanner(Planner):
    def plan(self, speculation, budget):
        return np.array([[len(speculation.tokens), 5]])

class Fraction(Drafter):
    def guess(self, branches):
        return [Guess(1.5) for branch in branches]

class Echo(Drafter):
    def guess(self, branches):
        return [Guess(branch.tokens[-1]) for branch in branches]

class Wild(Drafter):
    def guess(self, branches):
        return [Guess(10**6) for branch in branches]

class Nothing(Planner):
    def plan(self, speculation, budget):
        return []

class Forgetful(Planner, Drafter):
    def plan(self, speculation, budget):
        pass

    def guess(self, branches):
        pass

class Bare(Planner, Drafter):
    def plan(self, speculation, budget):
        return [5]

    def guess(self, branches):
        return [5 for branch in branches]

class Overreaching(Planner):
    def plan(self, speculation, budget):
        return [(99, 5)]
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
        ({"backup": "my_ideas.py:Absent"}, "not its file, as in my_ideas:Absent"),
        ({"draft": "__main__:Mine"}, "move the class to a module of its own"),
        ({"draft": "my_ideas:Wild"}, "Wild guessed 1000000"),
        ({"draft": "my_ideas:Fraction"}, "Fraction guessed 1.5"),
        ({"draft": "my_ideas:Forgetful"}, "Forgetful.guess returned None"),
        ({"draft": "my_ideas:Bare"}, "Bare guessed 5; it must give Guess"),
        ({"mode": "ssd", "fan_out": "my_ideas:Forgetful"}, "Forgetful.plan returned None"),
        ({"mode": "ssd", "fan_out": "my_ideas:Bare"}, "Bare planned 5, which is no Outcome"),
        ({"mode": "ssd", "fan_out": "my_ideas:Overreaching"}, "Overreaching planned the impossible outcome"),
        ({"tree_nodes": 7, "coupling": "rejection"}, "tree_nodes needs the coupling 'gumbel'"),
        ({"saguaro_c": 0.5}, "only under the coupling 'rejection'"),
    ],
)
def test_mistakes_are_named(target, options, message):
    with pytest.raises(SaguaroError, match=message), LLM(target, **{"draft": "ngram", "mode": "sd"} | options) as llm:
        llm.generate("a", CONSTANT)


@pytest.mark.parametrize("mode", ["sd", "ssd"])
def test_numpy_numbers_are_as_good_as_plain_ones(target, mode):
    with LLM(target, "my_ideas:NumpyEcho", mode=mode, fan_out="my_ideas:NumpyPlanner", lookahead=3) as llm:
        stats = llm.generate("a", CONSTANT)[0].stats
    assert stats.accepted_tokens >= 27
    assert (stats.cache_hits >= 9) == (mode == "ssd")
