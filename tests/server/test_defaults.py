"""Who decides what a request leaves out, and the fields that rollouts and editors use."""

import json

import pytest
import torch

from saguaro import LLM, SaguaroError, SamplingParams
from saguaro.config import Settings
from tests import tiny
from tests.server.conftest import serving

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    """It has fill-in-the-middle tokens and a generation config, and the server has defaults of its own."""
    tokenizer, marks = tiny.byte_tokenizer(), ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
    tokenizer.add_special_tokens({"additional_special_tokens": marks})
    folder = tmp_path_factory.mktemp("coder")
    tiny.save(tiny.random_model(vocab_size=272), folder, tokenizer)
    (folder / "generation_config.json").write_text(json.dumps({"top_p": 0.7, "temperature": 0.6}))
    listed = {"sampling": {"temperature": 0.4, "max_tokens": 3}, "system": "Be dry.", "aliases": ["other"]}
    with serving(Settings(str(folder), mode="ar"), listed) as served:
        yield served


@pytest.fixture
def sequence_of(coder, monkeypatch):
    seen, add = [], coder.parts.engine.add
    monkeypatch.setattr(coder.parts.engine, "add", lambda one: (seen.append(one), add(one)))

    def post(path, **body):
        response = coder.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return seen[-1]

    return post


def test_the_request_then_the_operator_then_the_checkpoint_then_ollama(sequence_of):
    def knobs(path, **body):
        params = sequence_of(path, messages=HELLO, **body).params
        return params.temperature, params.top_p, params.top_k, params.repeat_last_n

    assert knobs("/v1/chat/completions", model="other") == (0.4, 0.7, 0, -1)
    assert knobs("/api/chat") == (0.4, 0.7, 40, 64)
    assert knobs("/api/chat", options={"temperature": 0, "top_k": 0}) == (0, 0.7, 0, 64)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/api/chat"])
def test_the_system_message_is_for_chats_without_one(path, coder, sequence_of):
    decode = coder.parts.input_processor.tokenizer.decode
    prompt = sequence_of(path, messages=HELLO, max_tokens=1).prompt
    assert "[system]Be dry.[user]Hello" in decode(prompt)
    assert coder.http.post("/tokenize", json={"messages": HELLO}).json()["tokens"] == prompt
    own = [{"role": "system", "content": "Be wet."}, *HELLO]
    assert "dry" not in decode(sequence_of(path, messages=own, max_tokens=1).prompt)


def test_filling_in_the_middle(coder, served, sequence_of):
    tokenizer = coder.parts.input_processor.tokenizer
    prefix, suffix = "def f(<|fim_middle|>", "): pass"
    asked = [
        sequence_of("/infill", input_prefix=prefix, input_suffix=suffix, samplers=["top_k", "infill"]),
        sequence_of("/api/generate", prompt=prefix, suffix=suffix),
        sequence_of("/v1/completions", prompt=prefix, suffix=suffix),
    ]
    for sequence in asked:
        assert tokenizer.decode(sequence.prompt) == f"<s><|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>"
        assert sequence.prompt.count(tokenizer.token_id("<|fim_middle|>")) == 1
    body = {"input_prefix": "a", "input_suffix": "b", "seed": 1, "n_predict": 9}
    whole = coder.http.post("/infill", json=body).json()
    lines = coder.http.post("/infill", json=body | {"stream": True}).text.split("\n\n")[:-1]
    assert "".join(json.loads(line.removeprefix("data: "))["content"] for line in lines) == whole["content"]
    assert "insert" in coder.http.post("/api/show", json={"model": "tiny"}).json()["capabilities"]
    assert "no fill-in-the-middle" in served.http.post("/infill", json=body).text


def test_prompt_logprobs_are_those_of_transformers(served, oracle):
    more = {"prompt_logprobs": 2, "return_token_ids": True, "max_tokens": 2}
    completion = served.http.post("/v1/completions", json={"prompt": "the cactus", **more}).json()["choices"][0]
    chat = served.http.post("/v1/chat/completions", json={"messages": HELLO, **more}).json()
    for reply in (completion, chat):
        ids, (first, *scores) = reply["prompt_token_ids"], reply["prompt_logprobs"]
        expected = oracle(torch.tensor([ids])).logits[0].log_softmax(-1)
        assert first is None
        for token, own, row in zip(ids[1:], scores, expected[:-1], strict=True):
            assert own[str(token)]["logprob"] == pytest.approx(float(row[token]), abs=1e-3)
            assert own[str(int(row.argmax()))]["rank"] == 1


def test_add_special_tokens_and_a_reset(served):
    def post(path, **body):
        return served.http.post(path, json={"return_token_ids": True, "max_tokens": 1, **body}).json()

    def cached():
        return post("/v1/completions", prompt="x" * 70)["usage"]["prompt_tokens_details"]["cached_tokens"]

    plain = post("/v1/completions", prompt="ab", add_special_tokens=False)["choices"][0]["prompt_token_ids"]
    assert post("/v1/completions", prompt="ab")["choices"][0]["prompt_token_ids"] == [tiny.BOS, *plain]
    usual = post("/v1/chat/completions", messages=HELLO)["prompt_token_ids"]
    added = post("/v1/chat/completions", messages=HELLO, add_special_tokens=True)["prompt_token_ids"]
    assert added == [tiny.BOS, *usual]
    assert [cached(), cached()] == [0, 64]
    assert served.http.post("/reset_prefix_cache").status_code == 200
    assert [cached(), cached()] == [0, 64]


def test_the_library_takes_what_rollouts_send_to_vllm(target, capsys):
    def run(seed):
        with LLM(target, mode="ar", seed=seed) as llm:
            prompts = [{"prompt_token_ids": [1, 2, 3]}, {"prompt_token_ids": [1, 2, 3]}, {"prompt": "a"}]
            with pytest.raises(SaguaroError, match="prompt_embeds"):
                llm.generate({"prompt_embeds": []})
            return tiny.ids(llm.generate(prompts, SamplingParams(max_tokens=12, ignore_eos=True), use_tqdm=True))

    first = run(1)
    assert first == run(1) != run(2)
    assert first[0] != first[1]
    assert "3/3" in capsys.readouterr().err
