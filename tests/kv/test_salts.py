"""Requests share cached prefixes only within a salt, in the target and in the draft."""

from dataclasses import replace

import pytest

from saguaro import LLM, SaguaroError, SamplingParams
from saguaro.kv.pages import NO_SALT, salted
from tests import tiny

PROMPT = list(range(1, 70))
PARAMS = SamplingParams(seed=1, max_tokens=8, ignore_eos=True)


def cached_tokens(llm, **params):
    return llm.generate(PROMPT, replace(PARAMS, **params))[0].num_cached_tokens


def test_a_prefix_is_shared_within_its_salt_alone(target):
    with LLM(target) as llm:
        salts = ["a", "b", None, "a", "b", None, "\ud800"]
        assert [cached_tokens(llm, cache_salt=salt) for salt in salts] == [0, 0, 0, 64, 64, 64, 0]


def test_without_cache_prompt_nothing_is_read_or_left(target):
    with LLM(target) as llm:
        wishes = [False, False, True, True, False]
        assert [cached_tokens(llm, cache_prompt=wish) for wish in wishes] == [0, 0, 0, 64, 0]


def test_nobody_waits_for_a_prefix_of_another_salt(target):
    with LLM(target) as llm:
        engine = tiny.engine_of(llm)
        for salt in "ab":
            engine.add(llm._parts.input_processor.request(PROMPT, replace(PARAMS, cache_salt=salt)).sequences[0])
        engine.step()
        assert len(engine.scheduler.running) == 2


def test_the_draft_reads_a_prompt_again_for_another_salt(target, draft):
    def rows_read(salt):
        rounds.clear()
        llm.generate(PROMPT, replace(PARAMS, cache_salt=salt))
        return sum(step.rows for round in rounds for step in round.draft_steps if step.kind == "prefill")

    with LLM(target, draft, mode="sd", lookahead=3) as llm:
        rounds = []
        tiny.engine_of(llm).observers.append(type("Observer", (), {"observe": staticmethod(rounds.append)}))
        assert [rows_read(salt) >= 64 for salt in "aab"] == [True, False, True]


def test_each_part_of_a_salt_counts_and_so_does_their_order():
    twice = [salted(salted(NO_SALT, first), second) for first, second in [(b"a", b"b"), (b"b", b"a"), (b"ab", b"")]]
    assert len({NO_SALT, salted(NO_SALT, b""), salted(NO_SALT, b"ab"), *twice}) == 6


def test_a_salt_is_never_empty_and_never_shown():
    assert "secret" not in repr(SamplingParams(cache_salt="secret"))
    with pytest.raises(SaguaroError, match="cache_salt must be a non-empty string"):
        SamplingParams(cache_salt="")
