"""A known field that would change the answer is obeyed or refused, on every route."""

import json

import pytest
from typer.main import get_command

from saguaro.cli.main import app
from saguaro.errors import OptionError
from saguaro.server import run

HELLO = [{"role": "user", "content": "Hello"}]
CHAT, COMPLETE, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
LIKE_OPENAI = [CHAT, COMPLETE, RESPONSES, MESSAGES]
ROUTES = [*LIKE_OPENAI, "/api/chat", "/api/generate"]


def post(served, path, words="Hello", max_tokens=1, **more):
    messages, options = [{"role": "user", "content": words}], {"num_predict": max_tokens} | more.pop("options", {})
    body = {
        CHAT: {"messages": messages, "max_tokens": max_tokens},
        COMPLETE: {"prompt": words, "max_tokens": max_tokens},
        RESPONSES: {"input": words, "max_output_tokens": max_tokens},
        MESSAGES: {"messages": messages, "max_tokens": max_tokens},
        "/api/chat": {"messages": messages, "stream": False, "options": options},
        "/api/generate": {"prompt": words, "stream": False, "options": options},
    }[path]
    return served.http.post(path, json=body | more)


@pytest.fixture
def sequences(served, monkeypatch):
    """Those that the engine is given."""
    seen, add = [], served.parts.engine.add
    monkeypatch.setattr(served.parts.engine, "add", lambda one: (seen.append(one), add(one)))
    return seen


@pytest.mark.parametrize("path", ROUTES)
def test_a_prefix_is_shared_only_within_a_salt_and_only_if_wanted(served, sequences, path):
    def is_cached(**fields):
        assert post(served, path, f"A secret of {path}. " * 4, **fields).status_code == 200
        return sequences[-1].cached > 16

    assert [is_cached(cache_salt=salt) for salt in ("a", "b", "a", None)] == [False, False, True, False]
    assert [is_cached(cache_prompt=wanted) for wanted in (False, True)] == [False, True]
    assert post(served, path, cache_salt="").status_code == 400


def test_ollamas_options_take_a_salt_too(served, sequences):
    post(served, "/api/chat", options={"cache_salt": "a"})
    assert sequences[0].params.cache_salt == "a"


@pytest.mark.parametrize("path", LIKE_OPENAI)
def test_fields_that_are_not_built_are_refused_unless_neutral(served, path):
    values = {
        "logprobs_mode": ("processed_logprobs", "raw_logprobs"),
        "logprob_token_ids": ([1], []),
        "repetition_detection": ({"min_count": 2}, None),
        "web_search_options": ({}, None),
        "samplers": (["top_k"], []),
        "n_probs": (3, 0),
        "reasoning_budget": (0, -1),
        "t_max_predict_ms": (5, -1),
        "mirostat": (2, 0),
    }
    if path in (RESPONSES, MESSAGES):
        values |= {"n": (2, 1), "return_token_ids": (True, False), "logprobs": (True, False)}
    for name, (telling, _) in values.items():
        assert f"{name} is not supported" in post(served, path, **{name: telling}).text
    assert post(served, path, **{name: neutral for name, (_, neutral) in values.items()}).status_code == 200


@pytest.mark.parametrize("path", LIKE_OPENAI)
def test_sampling_fields_hold_on_every_route(served, sequences, path):
    fields = {"min_p": 0.5, "repetition_penalty": 1.5, "ignore_eos": True, "presence_penalty": 1.0}
    post(served, path, **fields, stop=["x"], guided_regex="a+")
    params = sequences[0].params
    assert {name: getattr(params, name) for name in fields} == fields
    assert (params.stop, params.structured_outputs) == (("x",), {"regex": "a+"})


@pytest.mark.parametrize("path", LIKE_OPENAI)
def test_documents_without_a_place_are_refused(served, path):
    response = post(served, path, documents=[{"title": "Tides", "text": "At six."}])
    assert (response.status_code, "documents" in response.text) == (400, True)
    assert post(served, path, documents=[]).status_code == 200


@pytest.mark.parametrize("path", [CHAT, "/api/chat"])
def test_a_window_for_penalties_is_obeyed(served, sequences, path):
    def ask(**fields):
        return post(served, path, **fields) if path == CHAT else post(served, path, options=fields)

    ask(repeat_last_n=64, repeat_penalty=1.5)
    assert [(one.params.repeat_last_n, one.params.repetition_penalty) for one in sequences] == [(64, 1.5)]


def test_of_two_formats_neither_is_dropped(served):
    response = post(served, CHAT, response_format={"type": "json_object"}, structured_outputs={"regex": "a"})
    assert "only one of response_format and structured_outputs" in response.text


def test_the_tokenizers_route_refuses_another_template(served):
    response = served.http.post("/tokenize", json={"messages": HELLO, "chat_template": "x"})
    assert "chat_template is not supported" in response.text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, COMPLETE])
def test_token_ids_are_returned_where_vllm_has_them(served, sequences, path, stream):
    response = post(served, path, max_tokens=9, n=2, return_token_ids=True, stream=stream)
    lines = [line.removeprefix("data: ") for line in response.text.splitlines()]
    chunks = [json.loads(line) for line in lines if line.startswith("{")]
    about_prompt = chunks[0] if path == CHAT else chunks[0]["choices"][0]
    assert about_prompt["prompt_token_ids"] == sequences[0].prompt
    for index, sequence in enumerate(sequences):
        choices = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
        assert sequence.prompt + [token for one in choices for token in one.get("token_ids", [])] == sequence.tokens


def test_the_prompts_text_and_tokens_named_by_their_ids(served, sequences):
    reply = post(served, CHAT, logprobs=True, return_prompt_text=True, return_tokens_as_token_ids=True).json()
    assert reply["prompt_text"] == served.parts.input_processor.tokenizer.decode(sequences[0].prompt)
    assert reply["choices"][0]["logprobs"]["content"][0]["token"] == f"token_id:{sequences[0].tokens[-1]}"


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_a_wrong_schema_is_refused_even_if_not_strict(served, path):
    schema = {"type": "object", "properties": {"a": {"$ref": "#/$defs/Prot"}}, "$defs": {"Port": {"type": "string"}}}
    form = {"name": "x", "schema": schema, "strict": False}
    fields = {
        CHAT: {"response_format": {"type": "json_schema", "json_schema": form}},
        RESPONSES: {"text": {"format": {"type": "json_schema", **form}}},
        MESSAGES: {"output_config": {"format": {"type": "json_schema", **form}}},
    }
    response = post(served, path, **fields[path])
    assert (response.status_code, "Prot" in response.text) == (400, True)


@pytest.mark.parametrize(
    ("flags", "key", "named"),
    [
        ([], "", "SAGUARO_API_KEY"),
        ([], " \n", "SAGUARO_API_KEY"),
        (["--api-key", ""], "sesame", "--api-key"),
        (["--host", ""], "sesame", "--host"),
        (["--served-model-name", " "], "sesame", "--served-model-name"),
    ],
)
def test_an_empty_guard_keeps_the_server_from_starting(target, monkeypatch, flags, key, named):
    monkeypatch.setenv("SAGUARO_API_KEY", key)
    monkeypatch.setattr(run, "bind", lambda *_: pytest.fail("it started"))
    with pytest.raises(OptionError, match=f"^{named} is empty"):
        get_command(app).main(["serve", target, *flags], standalone_mode=False)
