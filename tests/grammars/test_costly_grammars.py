"""A grammar that is slow, or reaches its limits, does so alike in every mode and troubles only its own request."""

import gc
import random
import threading
import weakref
from dataclasses import replace

import numpy as np
import pytest

from saguaro import LLM, SaguaroError, SamplingParams
from saguaro.grammars import compiler as grammar
from saguaro.grammars import matcher
from saguaro.grammars.compiler import Grammars
from saguaro.grammars.guide import Guide
from saguaro.grammars.matcher import Matcher
from saguaro.grammars.schemas import as_lark
from saguaro.grammars.thread import GrammarThread
from tests import tiny
from tests.rig import TOKENIZER

AMBIGUOUS = {"grammar": "start: e\ne: e e | /[a-z ]/"}
LETTERS = SamplingParams(seed=1, max_tokens=12, structured_outputs={"regex": "[a-z]{40}"})


def string_like(pattern):
    return {"json": {"type": "string", "pattern": pattern}}


@pytest.fixture
def matchers(monkeypatch):
    """Weak references to those that are compiled in this process."""
    made, compile = [], Matcher.__init__
    monkeypatch.setattr(Matcher, "__init__", lambda own, *args: made.append(weakref.ref(own)) or compile(own, *args))
    return made


def test_a_heavy_pattern_reaches_its_limit_at_the_same_token(speculative, plain, monkeypatch):
    from llguidance import LLParserLimits

    # A vocabulary of bytes needs far less fuel than a real one.
    monkeypatch.setattr(matcher, "limits", lambda: LLParserLimits(step_lexer_fuel=20_000, verbose_errors=False))
    wanted = string_like(r"^(\w{1,30} ?){1,100}$")
    params = SamplingParams(seed=1, n=2, max_tokens=150, min_tokens=150, structured_outputs=wanted)
    params = replace(params, logit_bias=dict.fromkeys(TOKENIZER.encode("abcdef", special_tokens=False), 20))
    outputs = plain.generate("a", params)[0].outputs
    assert all(output.token_ids and "could not be followed: lexer" in output.stop_reason for output in outputs)
    assert plain.generate("a", params)[0].outputs == outputs
    assert speculative.generate("a", params)[0].outputs == outputs


def test_500_optional_properties(plain):
    schema = {"type": "object", "properties": {f"p{index}": {"type": "integer"} for index in range(500)}}
    [quote] = TOKENIZER.encode('"', special_tokens=False)
    params = SamplingParams(seed=1, max_tokens=12, logit_bias={quote: 20}, structured_outputs={"json": schema})
    [output] = plain.generate("a", params)[0].outputs
    assert output.text.startswith('{"') and output.finish_reason == "length"


def test_min_tokens_past_the_end_of_a_grammar_does_not_blame_the_logits(plain):
    [output] = plain.generate("a", SamplingParams(min_tokens=5, structured_outputs={"choice": ["x"]}))[0].outputs
    assert output.finish_reason == "error" and "NaN" not in output.stop_reason


def test_nested_repeats_are_refused_and_nothing_is_kept(plain, matchers):
    params = SamplingParams(structured_outputs=string_like("^((a{100}){100}){100}$"))
    for _ in range(2):
        with pytest.raises(SaguaroError, match="cannot be used: lexer error"):
            plain.generate("a", params)
    assert [made() for made in matchers] == [None]


def test_only_so_many_checks_are_kept(matchers, monkeypatch):
    monkeypatch.setattr(grammar, "MAX_CHECKS", 2)
    grammars = Grammars(TOKENIZER.as_json)
    for letter in "abbca":
        grammars.guides(f'start: "{letter}"')
    assert len(matchers) == 4


def test_only_samples_with_a_seat_have_a_parser(target, matchers):
    with LLM(target, max_num_seqs=2) as llm:
        engine, request = tiny.engine_of(llm), llm._parts.input_processor.request("a", replace(LETTERS, n=128))
        for sequence in request.sequences:
            engine.add(sequence)
        while not request.sequences[1].output:
            engine.step()
        assert len(matchers) == 1 + 2  # the first checked the grammar
        for sequence in request.sequences:
            engine.abort(sequence)
        request.sequences[0].client.grammar_thread.submit(gc.collect).result()
        assert not any(made() for made in matchers)


@pytest.mark.parametrize("mode", ["ar", "sd"])
def test_a_stuck_grammar_holds_up_nobody_and_stops_with_its_request(target, draft, plain, mode, monkeypatch):
    params = SamplingParams(seed=1, max_tokens=40, ignore_eos=True)
    with LLM(target, draft, mode=mode, lookahead=3) as llm:
        [alone] = llm.generate("b", params)
        engine, input_processor = tiny.engine_of(llm), llm._parts.input_processor
        slow = input_processor.request("a", SamplingParams(n=4, min_tokens=60, structured_outputs=AMBIGUOUS)).sequences
        [other] = input_processor.request("b", params).sequences
        for sequence in slow:
            engine.add(sequence)
        while not all(sequence.output for sequence in slow):
            engine.step()

        thread, gate, begun, mask = slow[0].client.grammar_thread, threading.Event(), [], Matcher.mask
        thread.submit(list).result()
        monkeypatch.setattr(Matcher, "mask", lambda own: begun.append(1) or (gate.wait(60) and mask(own)))
        engine.add(other)
        steps = 0
        while not other.finish_reason:
            steps += 1
            engine.step()
        assert (other.output, steps) == (alone.outputs[0].token_ids, alone.stats.rounds + 1)

        for sequence in slow:
            engine.abort(sequence)
        gate.set()
        thread.submit(list).result()
        assert 1 <= len(begun) <= (2 if mode == "sd" else 1)  # the target's, and perhaps the draft's


def test_late_masks_do_not_change_the_text(self_drafted, plain, monkeypatch):
    params = [replace(LETTERS, seed=seed, max_tokens=30, logprobs=1, frequency_penalty=1) for seed in range(3)]
    expected = [result.outputs for result in plain.generate(["a"] * 3, params)]
    rng, wait_for_mask = random.Random(0), Guide.wait_for_mask
    monkeypatch.setattr(Guide, "wait_for_mask", lambda guide: wait_for_mask(guide) and rng.random() < 0.6)
    results = self_drafted.generate(["a"] * 3, params)
    assert [result.outputs for result in results] == expected
    assert any(0 < result.stats.accepted_tokens < result.stats.drafted_tokens for result in results)


def test_taking_a_token_without_the_lock_gives_the_same_masks(monkeypatch):
    def masks():
        [guide], seen = Grammars(TOKENIZER.as_json).guides(as_lark({"regex": "ab[c-e]+f"})), []
        guide.start(GrammarThread())
        for token in TOKENIZER.encode("abcdf", special_tokens=False):
            guide.advance(token)
            seen.append(guide.mask)
        return seen

    usual = masks()
    monkeypatch.setattr(matcher, "_SLOW_MASK_S", 0.0)
    assert masks() == usual and usual[-1].may_end


def test_python_waits_for_a_lane_before_it_exits():
    assert not GrammarThread().submit(threading.current_thread).result().daemon


def test_a_draft_gives_up_a_grammar_whose_tokens_are_slow(monkeypatch):
    monkeypatch.setattr("saguaro.grammars.thread.PATIENCE_S", 60.0)
    root = Grammars(TOKENIZER.as_json).start(as_lark(AMBIGUOUS), GrammarThread())
    assert np.any(root.allowed(tiny.VOCAB, ()))
    monkeypatch.setattr("saguaro.grammars.prefix._SLOWEST_TOKEN_S", -1.0)
    assert not root.along(TOKENIZER.encode("abc", special_tokens=False)).is_legal()
    assert not np.any(root.allowed(tiny.VOCAB, ()))
