"""Whole engines with each kind of head, and with a draft that has another tokenizer. The text never changes."""

import functools
import os
import signal
from types import SimpleNamespace

import pytest

from saguaro import LLM, SaguaroError, SamplingParams
from saguaro.transport import network
from tests import tiny
from tests.heads.oracles import KINDS
from tests.processes import wait_for
from tests.remote.test_service import SECRET, service

PROMPTS = ["a", "the thin one in another", "é" * 40]
GREEDY = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)
# Under this much noise, even a head with random weights is often right.
SAMPLED = SamplingParams(temperature=2.0, top_p=0.95, repetition_penalty=1.1, seed=2, max_tokens=40, ignore_eos=True)
FOREIGN = "another tokenizer"
AHEAD = [kind for kind in (*KINDS, FOREIGN) if kind != "assistant"]


@pytest.fixture(scope="module")
def pair_of(oracle_of, target, oracle, tmp_path_factory):
    @functools.cache
    def pair(kind):
        if kind != FOREIGN:
            model, draft = oracle_of(kind).model, oracle_of(kind).draft
        else:
            model, draft = target, tiny.save(oracle, tmp_path_factory.mktemp("foreign"), tiny.byte_tokenizer((40, 50)))
        with LLM(model) as llm:
            texts = [tiny.ids(llm.generate(PROMPTS, params)) for params in (GREEDY, SAMPLED)]
        return SimpleNamespace(model=model, draft=draft, greedy=texts[0], sampled=texts[1])

    return pair


def assert_same_text(llm, pair):
    assert tiny.ids(llm.generate(PROMPTS, GREEDY)) == pair.greedy
    results = llm.generate(PROMPTS, SAMPLED)
    assert tiny.ids(results) == pair.sampled
    assert sum(result.stats.accepted_tokens for result in results) > 5
    return results


@pytest.mark.parametrize("kind", [*KINDS, FOREIGN])
def test_in_turns(pair_of, kind):
    pair = pair_of(kind)
    for options in ({"mode": "sd", "lookahead": 3}, {"mode": "sd", "lookahead": 3, "tree_nodes": 7}):
        with LLM(pair.model, pair.draft, **options) as llm:
            assert_same_text(llm, pair)
    with LLM(pair.model, pair.draft, mode="sd") as llm:  # the probe times it, and the policy shapes its proposals
        assert tiny.ids(llm.generate(PROMPTS, SAMPLED)) == pair.sampled


@pytest.mark.fallback
@pytest.mark.parametrize("kind", AHEAD)
def test_ahead_and_through_a_crash(pair_of, kind, monkeypatch):
    monkeypatch.setattr("saguaro.transport.remote.MIN_DEADLINE_S", 60.0)
    pair = pair_of(kind)
    with LLM(pair.model, pair.draft, mode="ssd", lookahead=3, tree_nodes=5, cache_budget=8, backup="draft") as llm:
        child = tiny.child_of(llm)
        assert sum(result.stats.cache_hits for result in assert_same_text(llm, pair)) > 0
        assert tiny.child_of(llm) is child

        engine, rounds = tiny.engine_of(llm), []

        def crash_and_come_back(round):
            rounds.append(round)
            if len(rounds) == 3:
                os.kill(child.pid, signal.SIGKILL)
            if len(rounds) == 6:
                wait_for(lambda: engine.speculator.poll().state == "ready")

        engine.observers.append(SimpleNamespace(observe=crash_and_come_back))
        assert tiny.ids(llm.generate(PROMPTS, SAMPLED)) == pair.sampled
        assert tiny.child_of(llm) is not child
        assert any(one.accepted for round in rounds[6:] for one in round.sequences)


@pytest.mark.parametrize("kind", ["eagle3", "dflash 2", "assistant", FOREIGN])
def test_under_rejection_sampling(pair_of, kind):
    pair = pair_of(kind)
    with LLM(pair.model, pair.draft, mode="sd", lookahead=3, coupling="rejection") as llm:
        assert tiny.ids(llm.generate(PROMPTS, GREEDY)) == pair.greedy
        assert sum(result.stats.accepted_tokens for result in llm.generate(PROMPTS, SAMPLED)) > 5


def test_a_head_beside_two_ranks(pair_of):
    """The tap after the last layer also makes every rank keep all its rows to the end."""
    pair = pair_of("mtp")
    options = {"mode": "sd", "lookahead": 3, "draft_quantization": "none"}
    with LLM(pair.model, "mtp", **options) as one, LLM(pair.model, "mtp", tensor_parallel_size=2, **options) as two:
        accepted = [[result.stats.accepted_tokens for result in assert_same_text(llm, pair)] for llm in (one, two)]
    assert accepted[0] == accepted[1]


@pytest.mark.parametrize("kind", ["eagle3", FOREIGN])
def test_on_another_host(pair_of, kind, tmp_path, monkeypatch):
    monkeypatch.setenv(network.SECRET_VARIABLE, SECRET[network.SECRET_VARIABLE])
    pair = pair_of(kind)
    with service(pair.draft, tmp_path / "log", more=["--target", pair.model, "--cache-budget", "8"]) as address:
        with LLM(pair.model, speculator=address, mode="ssd", lookahead=3) as llm:
            assert sum(result.stats.cache_hits for result in assert_same_text(llm, pair)) > 5
        if kind != FOREIGN:
            with pytest.raises(SaguaroError, match="whose width is 48; the engine's is 64"):
                LLM(pair_of("mtp").model, speculator=address)


@pytest.mark.parametrize("name", ["mtp", "mtp, experts in gguf", "mtp, in its own gguf"])
def test_the_automatic_draft_is_the_models_own_head(oracle_of, name):
    with LLM(oracle_of(name).model, "auto", mode="sd", lookahead=2) as llm:
        assert llm._parts.settings.draft == "mtp"
        assert llm.generate("a", SAMPLED)[0].stats.accepted_tokens > 0


@pytest.mark.parametrize(
    ("kind", "said"),
    [("eagle3", "is a head"), ("mtp", "is a head"), ("dflash", "whole block"), ("assistant", "cannot")],
)
def test_plan_knows_a_head_by_its_config(oracle_of, saguaro, kind, said):
    oracle = oracle_of(kind)
    code, out, _ = saguaro("plan", oracle.model, "--draft", oracle.draft, "--gpu", "h100", "--batch", 1, "--json")
    assert code == 0
    assert said in out
    assert ('"mode": "ssd"' in out) == oracle.can_run_ahead
