"""The app of check-langchain. It runs in an environment of its own."""

import sys

import httpx
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_ollama import ChatOllama, OllamaEmbeddings
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

FACTS = ["The greenhouse key is under the blue pot.", "The shop closes at six.", "Water the ferns on Mondays."]
QUESTION = "Where is the greenhouse key?"


def main(url):
    chat, embedder = (model["id"] for model in httpx.get(f"{url}/v1/models", timeout=60).json()["data"])
    place = {"base_url": f"{url}/v1", "api_key": "none"}
    for model, embeddings in (
        (
            ChatOpenAI(model=chat, temperature=0, max_tokens=24, **place),
            OpenAIEmbeddings(model=embedder, check_embedding_ctx_length=False, **place),
        ),
        (
            ChatOllama(model=chat, temperature=0, num_predict=24, base_url=url),
            OllamaEmbeddings(model=embedder, base_url=url),
        ),
    ):
        [found] = (
            InMemoryVectorStore.from_texts(FACTS, embeddings).as_retriever(search_kwargs={"k": 1}).invoke(QUESTION)
        )
        answer = model.invoke(f"{found.page_content}\n\n{QUESTION}").content
        print(f"{type(model).__name__}: {answer}")
        assert found.page_content == FACTS[0] and "blue pot" in answer


if __name__ == "__main__":
    main(sys.argv[1])
