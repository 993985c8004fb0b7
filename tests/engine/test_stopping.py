"""Every way to stop, at every offset within an accepted run."""

from dataclasses import replace

import pytest

from saguaro import LLM, SaguaroError, SamplingParams
from tests import tiny

PROMPT = "in the beginning"
# Printable characters, each at most once, so that a token and its text are the same thing.
LETTERS = SamplingParams(
    temperature=0, max_tokens=16, presence_penalty=2, frequency_penalty=2, logit_bias=dict.fromkeys(range(94), 50)
)


@pytest.fixture(scope="module")
def full(plain):
    output = plain.generate(PROMPT, LETTERS)[0].outputs[0]
    assert len(set(output.text)) == len(output.token_ids) == 16
    return output


@pytest.mark.parametrize("offset", range(9))
def test_end_of_sequence(self_drafted, full, offset, monkeypatch):
    monkeypatch.setitem(vars(self_drafted._parts.input_processor), "eos_ids", {full.token_ids[offset]})
    stream = self_drafted.stream(PROMPT, LETTERS)
    assert "".join(stream) == full.text[:offset]
    output, stats = stream.result.outputs[0], stream.result.stats
    assert (output.token_ids, output.finish_reason, output.stop_reason) == (full.token_ids[: offset + 1], "stop", None)
    assert stats.decoded_tokens == offset
    assert stats.accepted_tokens == stats.drafted_tokens == offset - offset // 6


@pytest.mark.parametrize("offset", range(9))
def test_a_second_turn_after_a_stop_id(self_drafted, plain, full, offset):
    [first] = self_drafted.generate(PROMPT, replace(LETTERS, stop_token_ids=[full.token_ids[offset]]))
    assert first.outputs[0].stop_reason == full.token_ids[offset]
    turn = first.prompt_token_ids + first.outputs[0].token_ids + [9] * 20
    assert tiny.ids(self_drafted.generate(turn, LETTERS)) == tiny.ids(plain.generate(turn, LETTERS))


@pytest.mark.parametrize("limit", range(1, 12))
def test_max_tokens(self_drafted, full, limit):
    output = self_drafted.generate(PROMPT, replace(LETTERS, max_tokens=limit))[0].outputs[0]
    assert (output.token_ids, output.finish_reason) == (full.token_ids[:limit], "length")


@pytest.mark.parametrize(("start", "end"), [(0, 1), (2, 3), (2, 5), (5, 9), (6, 15)])
def test_stop_strings_inside_and_across_runs(self_drafted, full, start, end):
    stream = self_drafted.stream(PROMPT, replace(LETTERS, stop=[full.text[15], full.text[start:end]], logprobs=1))
    assert "".join(stream) == full.text[:start]
    output = stream.result.outputs[0]
    assert (output.text, output.stop_reason) == (full.text[:start], full.text[start:end])
    assert output.token_ids == full.token_ids[:end]
    assert len(output.logprobs) == end


def test_min_tokens_holds_off_every_stop(self_drafted, full):
    eager = SamplingParams(temperature=0, logit_bias={tiny.EOS: 100}, min_tokens=8)
    assert self_drafted.generate(PROMPT, eager)[0].outputs[0].token_ids.index(tiny.EOS) == 8
    late = replace(LETTERS, stop=[full.text[2], full.text[9]], min_tokens=5)
    assert self_drafted.generate(PROMPT, late)[0].outputs[0].text == full.text[:9]


def test_ignore_eos(self_drafted):
    params = SamplingParams(logit_bias={tiny.EOS: 100}, ignore_eos=True, max_tokens=9)
    assert tiny.ids(self_drafted.generate(PROMPT, params)) == [[tiny.EOS] * 9]


def test_the_output_fills_the_context_exactly(target, plain):
    params = SamplingParams(temperature=0, ignore_eos=True)
    with LLM(target, target, mode="sd", lookahead=7, kv_cache_tokens=32) as llm:
        assert tiny.ids(llm.generate([1] * 9, params)) == tiny.ids(
            plain.generate([1] * 9, replace(params, max_tokens=23))
        )
        with pytest.raises(SaguaroError, match="too long: it has 32 tokens"):
            llm.generate([1] * 32, params)


def test_a_dropped_stream_frees_its_pages(self_drafted):
    stream = self_drafted.stream(PROMPT, replace(LETTERS, max_tokens=500))
    next(stream)
    pool = self_drafted._parts.input_processor.pool
    assert pool.free_pages < pool.pages
    stream.close()
    assert pool.free_pages == pool.pages
    assert stream.result.outputs[0].finish_reason == "abort"
