import copy
import pickle

import numpy as np
import pytest

from saguaro import LLM, SaguaroError, SamplingParams
from tests import tiny

SHORT = SamplingParams(temperature=0, max_tokens=4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temprature": 1}, "did you mean 'temperature'"),
        ({"temperature": -1}, "temperature must be a number of at least 0 and at most 2"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"top_p": 0}, "top_p must be a number above 0"),
        ({"top_k": 1.5}, "top_k must be a whole number"),
        ({"max_tokens": 0}, "max_tokens must be"),
        ({"max_tokens": True}, "max_tokens must be"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens .* is above max_tokens"),
        ({"stop": ["ok", ""]}, "stop must be a non-empty string"),
        ({"logit_bias": {"x": 1}}, "logit_bias must be"),
        ({"logit_bias": {1: 101}}, "logit_bias must be"),
        ({"seed": 2**64}, "seed must be"),
    ],
)
def test_bad_parameters(options, message):
    with pytest.raises(SaguaroError, match=message):
        SamplingParams(**options)


def test_numpys_values_become_plain_ones():
    ids = np.array([3, 4])
    params = SamplingParams(top_k=ids[0], top_p=np.float32(0.5), stop_token_ids=ids, logit_bias={ids[1]: ids[0]})
    assert repr(params) == repr(SamplingParams(top_k=3, top_p=0.5, stop_token_ids=range(3, 5), logit_bias={4: 3.0}))


def test_parameters_can_be_copied_and_pickled():
    params = SamplingParams(stop="x", logit_bias={"3": 1}, seed=-1)
    assert copy.deepcopy(params) == pickle.loads(pickle.dumps(params)) == SamplingParams(stop=["x"], logit_bias={3: 1})


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "prompt 2: the prompt is empty"),
        ([], {}, "empty"),
        ("x" * 1024, {}, "too long: it has 1025 tokens, and the context holds 1024"),
        ([tiny.VOCAB], {}, "token ids run from 0 to 263"),
        ([-1], {}, "token ids run"),
        (None, {}, "not NoneType"),
        ("\ud800", {}, "not valid Unicode"),
        ("x", {"logit_bias": {tiny.VOCAB: 1}}, "logit_bias names token 264"),
        ("x", {"stop_token_ids": [tiny.VOCAB]}, "stop_token_ids names token 264"),
    ],
)
def test_a_bad_request_is_refused_and_harms_nothing(plain, prompt, options, message):
    running = plain.stream("neighbour", SamplingParams(seed=1, max_tokens=20))
    text = next(running)
    with pytest.raises(SaguaroError, match=message):
        plain.generate(["fine", prompt], SamplingParams(**options))
    assert text + "".join(running) == "".join(plain.stream("neighbour", SamplingParams(seed=1, max_tokens=20)))
    assert not tiny.engine_of(plain).is_busy


def test_every_form_of_prompt(plain):
    [text] = plain.generate("the", SHORT)
    tokens = text.prompt_token_ids
    assert tokens == [tiny.BOS, 259]
    for form in (tokens, [tokens], ["the"], np.array(tokens)):
        assert plain.generate(form, SHORT)[0].outputs == text.outputs
    assert plain.generate([], SHORT) == []


def test_a_chat_has_one_bos_and_a_normalised_history(plain):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "2", "tool_call_id": "1"},
    ]
    [result] = plain.chat(messages, SHORT)
    assert result.prompt == '<s>[system]a\nb[assistant]{"x": 1}[tool]2[assistant]'
    assert result.prompt_token_ids.count(tiny.BOS) == 1
    assert [other.outputs for other in plain.chat([messages, messages], SHORT)] == [result.outputs] * 2
    assert "[user]<tool_response>2</tool_response>" in plain.chat([{"role": "tool", "content": "2"}], SHORT)[0].prompt


def test_a_row_with_every_token_banned_fails_alone(speculative, plain):
    hopeless = SamplingParams(stop_token_ids=range(tiny.VOCAB), min_tokens=2)
    bad, good = speculative.generate(["a", "b"], [hopeless, SHORT])
    assert bad.outputs[0].finish_reason == "error"
    assert good.outputs == plain.generate("b", SHORT)[0].outputs


def test_a_closed_llm_says_so(target):
    llm = LLM(target)
    llm.close()
    llm.close()
    with pytest.raises(SaguaroError, match="closed"):
        llm.generate("a")
