"""Where Ollama's API is more lenient, or gives more, than the others."""

import ollama
import pytest

from tests.server.protocols import Ollama

HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"temperature": 0, "num_predict": 9}


@pytest.fixture
def theirs(served):
    return Ollama(served.url).client


def test_roles_and_keys_in_any_case_and_whole_numbers_as_floats(served):
    usual = {"messages": HELLO, "stream": False, "options": {"top_k": 40, "seed": 3, "num_predict": 9}}
    lenient = {
        "Messages": [{"Role": "USER", "Content": "Hello"}],
        "Stream": False,
        "options": {"top_k": 40.0, "seed": 3.0, "num_predict": 9.0},
    }
    first, second = (served.http.post("/api/chat", json=body).json() for body in (usual, lenient))
    assert first["message"] == second["message"] and second["eval_count"] == 9


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_are_those_of_chat_completions(theirs, client, stream):
    asked = {"logprobs": True, "top_logprobs": 2}
    reply = theirs.chat("tiny", HELLO, options=GREEDY, stream=stream, **asked)
    entries = [entry for part in (reply if stream else [reply]) for entry in part.logprobs or []]
    [choice] = client.chat.completions.create(
        model="tiny", messages=HELLO, temperature=0, max_tokens=9, **asked
    ).choices
    for entry, expected in zip(entries, choice.logprobs.content, strict=True):
        assert (entry.token, entry.logprob) == (expected.token, pytest.approx(expected.logprob, abs=1e-3))
        assert [one.token for one in entry.top_logprobs] == [one.token for one in expected.top_logprobs]


def test_the_context_of_a_reply_carries_the_conversation_on(theirs, says, prompts):
    says("<think>\nHm.\n</think>\n\nYes.")
    first = theirs.generate("tiny", "One")
    *_, last = parts = list(theirs.generate("tiny", "Two", context=first.context, stream=True))
    assert prompts[1] == f"{prompts[0]}<think>\nHm.\n</think>\n\nYes.</s>[user]Two</s>[assistant]"
    assert "".join(part.response for part in parts) == "Yes."
    assert len(last.context) == last.prompt_eval_count + last.eval_count
    assert theirs.generate("tiny", "One", raw=True).context is None
    with pytest.raises(ollama.ResponseError, match="token ids run from"):
        theirs.generate("tiny", "Two", context=[10**6])


def test_a_system_prompt_is_never_dropped(served, theirs, prompts, monkeypatch):
    with pytest.raises(ollama.ResponseError, match="raw prompt cannot have system"):
        theirs.generate("tiny", "Hello", system="Be brief.", raw=True)
    monkeypatch.setattr(served.parts.input_processor.tokenizer.wrapped, "chat_template", None)
    theirs.generate("tiny", "Hello", system="Be brief.", options=GREEDY)
    assert prompts[0].endswith("Be brief.\n\nHello")


def test_results_without_ids_find_their_calls_by_name(theirs, prompts):
    calls = [{"function": {"name": name, "arguments": {}}} for name in ("tide", "moon")]
    results = [{"role": "tool", "tool_name": name, "content": name.upper()} for name in ("moon", "tide")]
    theirs.chat("tiny", [*HELLO, {"role": "assistant", "tool_calls": calls}, *results], options=GREEDY)
    assert "[tool]TIDE</s>[tool]MOON</s>" in prompts[0]


def test_an_image_is_refused_in_the_question_and_a_note_in_a_result(theirs, prompts):
    with pytest.raises(ollama.ResponseError, match="cannot see images"):
        theirs.chat("tiny", [HELLO[0] | {"images": [b"pixels"]}])
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "view", "arguments": {}}}]}
    theirs.chat("tiny", [*HELLO, call, {"role": "tool", "images": [b"pixels"]}], options=GREEDY)
    assert "image here is left out" in prompts[0]


def test_the_running_model_and_the_heads_of_routes(served, theirs):
    [model] = theirs.ps().models
    assert (model.context_length, model.size_vram) == (1024, 0) and model.expires_at.year > 2100
    assert [served.http.head(path).status_code for path in ("/api/tags", "/api/version")] == [200, 200]
