"""Embeddings and reranking on real models, against sentence-transformers."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import ollama
import openai
import pytest

from saguaro import LLM, SaguaroError
from saguaro.server import one_model, run
from saguaro.server.settings import ListedModel, ServerSettings
from tests.server.conftest import Served

pytestmark = pytest.mark.real
EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["A saguaro may live for 150 years.", "Paris is in France.", " ¿Dónde? 仙人掌 ", "rain " * 90]
LONG = "The desert is dry. " * 400


@contextmanager
def serving(source):
    model = ListedModel("own", {"model": source})
    with run.bind("127.0.0.1", 0) as listener, one_model.loaded(model, ServerSettings(), print) as server:
        listener.listen()
        served = Served(f"http://127.0.0.1:{listener.getsockname()[1]}")
        thread = threading.Thread(target=server.run_on, args=[listener])
        thread.start()
        try:
            yield served
        finally:
            server.stop()
            thread.join()


@pytest.fixture(scope="module")
def embedder():
    with serving(EMBEDDER) as served:
        yield served


@pytest.fixture(scope="module")
def theirs(embedder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(EMBEDDER, local_files_only=True)


def vectors(served, given, **more):
    return np.array([one.embedding for one in served.client.embeddings.create(model="own", input=given, **more).data])


def test_openai(embedder, theirs):
    expected = theirs.encode(TEXTS)
    for more in ({}, {"encoding_format": "float"}):
        np.testing.assert_allclose(vectors(embedder, TEXTS, **more), expected, atol=1e-5)
    short = theirs.encode(TEXTS, truncate_dim=32, normalize_embeddings=True)
    np.testing.assert_allclose(vectors(embedder, TEXTS, dimensions=32), short, atol=1e-5)
    for special_tokens in (True, False):
        ids = theirs.tokenizer(TEXTS[:2], add_special_tokens=special_tokens)["input_ids"]
        np.testing.assert_allclose(vectors(embedder, ids), expected[:2], atol=1e-5)
    with ThreadPoolExecutor(8) as threads:
        together = list(threads.map(lambda text: vectors(embedder, text)[0], TEXTS * 4))
    np.testing.assert_allclose(together, np.tile(expected, (4, 1)), atol=1e-5)


@pytest.mark.parametrize(
    ("given", "more", "words"),
    [
        (["a", LONG], {}, "maximum context length is 256 tokens, but input 1"),
        ("", {}, "empty"),
        ("a", {"dimensions": 999}, "from 1 to 384"),
        ([[9906, 1917, 11, 420, 374, 264, 1296, 13]], {}, "check_embedding_ctx_length"),  # as tiktoken has a sentence
        (["a"] * 2049, {}, "more than 2048"),
    ],
)
def test_openai_refuses(embedder, given, more, words):
    with pytest.raises(openai.BadRequestError, match=words):
        vectors(embedder, given, **more)


def test_ollama_cuts_unless_it_is_told_not_to(embedder, theirs):
    client = ollama.Client(embedder.url, trust_env=False)
    np.testing.assert_allclose(client.embed("own", [LONG, "a"]).embeddings, theirs.encode([LONG, "a"]), atol=1e-5)
    np.testing.assert_allclose(client.embeddings("own", "a").embedding, theirs.encode("a"), atol=1e-5)
    assert client.embed("own", []).embeddings == []
    assert client.show("own").capabilities == ["embedding"]
    with pytest.raises(ollama.ResponseError, match="too long"):
        client.embed("own", LONG, truncate=False)


def test_reranking():
    from sentence_transformers import CrossEncoder

    query, documents = "How old does a cactus get?", [*TEXTS[::-1], LONG]
    with serving(RERANKER) as served:
        body = {"query": query, "documents": [{"text": documents[0]}, *documents[1:]], "top_n": 4}
        results = served.http.post("/v1/rerank", json=body).json()["results"]
        assert "is a reranker, not an embedding model" in served.http.post("/v1/embeddings", json={"input": "a"}).text
    expected = CrossEncoder(RERANKER, local_files_only=True).rank(query, documents, top_k=4)
    assert [one["index"] for one in results] == [one["corpus_id"] for one in expected]
    assert [one["relevance_score"] for one in results] == pytest.approx([one["score"] for one in expected], abs=1e-4)
    assert results[0]["document"]["text"] == TEXTS[0]


def test_the_library_and_the_wrong_kind_of_model(embedder, served, theirs, plain):
    with LLM(EMBEDDER) as llm:
        np.testing.assert_allclose([one.outputs.embedding for one in llm.embed(TEXTS)], theirs.encode(TEXTS), atol=1e-5)
        with pytest.raises(SaguaroError, match="cannot write text"):
            llm.generate("a")
    with pytest.raises(SaguaroError, match="is not an embedding model"):
        plain.embed("a")
    with pytest.raises(openai.BadRequestError, match="cannot write text"):
        embedder.client.completions.create(model="own", prompt="a")
    with pytest.raises(openai.BadRequestError, match="needs an embedding model"):
        served.client.embeddings.create(model="tiny", input="a")


def test_a_models_own_code_is_never_run(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "modules.json").write_text('[{"type": "custom.Module", "path": ""}]')
    with pytest.raises(SaguaroError, match="own code"):
        LLM(tmp_path)
