import json

import pytest

from saguaro import LLM, SaguaroError, SamplingParams
from saguaro.checkpoints import ollama_store
from tests.models.test_gguf import write
from tests.ollama_store import pull

LIBRARY = "registry.ollama.ai/library"


@pytest.fixture
def store(oracle, tmp_path, monkeypatch):
    write(oracle, tmp_path / "model.gguf")
    model, store = (tmp_path / "model.gguf").read_bytes(), tmp_path / "store"
    parameters = {"temperature": 0.3, "repeat_penalty": 1.2, "num_predict": 5, "stop": ["xyz"], "num_ctx": 64}
    pull(store, f"{LIBRARY}/cholla/4b", model=model, params=json.dumps(parameters).encode(), system=b"Be dry.")
    pull(store, f"{LIBRARY}/cholla/latest", model=model)
    pull(store, "registry.ollama.ai/someone/Own/v1", model=model, messages=b"[]")
    pull(store, "hf.co/someone/repo/Q4_K_M")
    monkeypatch.setenv("OLLAMA_MODELS", str(store))
    return store


def test_names(store):
    assert sorted(ollama_store.names()) == ["cholla:4b", "cholla:latest", "hf.co/someone/repo:Q4_K_M", "someone/Own:v1"]
    for name in ("cholla", "Cholla:latest", "library/cholla", f"{LIBRARY}/cholla:latest"):
        assert ollama_store.find(name).name == "cholla:latest"


def test_a_model_brings_its_parameters_and_system_message_and_nothing_is_written(store, saguaro):
    before = {path: path.stat().st_mtime_ns for path in store.rglob("*")}
    question = [{"role": "user", "content": "Hi"}]
    with LLM("cholla:4b", mode="ar") as llm:
        expected = SamplingParams(temperature=0.3, repetition_penalty=1.2, max_tokens=5, stop="xyz")
        assert llm.get_default_sampling_params() == expected
        assert "[system]Be dry.[user]Hi" in llm.chat(question)[0].prompt
        assert "dry" not in llm.chat([{"role": "system", "content": "Be wet."}, *question])[0].prompt
    status, _, errors = saguaro("chat", "cholla:4b", "--mode", "ar", stdin=b"/system\n")
    assert status == 0 and "The system message is: Be dry." in errors
    assert {path: path.stat().st_mtime_ns for path in store.rglob("*")} == before


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("cholla:4c", "ollama pull.*did you mean 'cholla:4b'"),
        ("someone/own:v1", "MESSAGE"),
        ("hf.co/someone/repo:Q4_K_M", "no GGUF file"),
    ],
)
def test_refusals(store, name, words):
    with pytest.raises(SaguaroError, match=words):
        LLM(name)
