"""A server of several models against its parts alone: embedding, decoding, switching, memory and a warm restart."""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import httpx
import openai
import psutil

from saguaro import LLM, SamplingParams
from saguaro.prompt_files.reader import read_prompts
from saguaro.server.one_model import resident_bytes

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
Figures = dict[str, Any]


class Service:
    def __init__(self, process: psutil.Process, url: str) -> None:
        self.process = process
        self.url = url
        self.http = httpx.Client(base_url=url, timeout=None, trust_env=False)

    def post(self, path: str, **body: Any) -> Any:
        return self.http.post(path, json=body).raise_for_status().json()

    def complete(self, model: str, prompt: str | list[int], tokens: int, **more: Any) -> Any:
        return self.post("/v1/completions", model=model, prompt=prompt, max_tokens=tokens, ignore_eos=True, **more)

    def unload(self, model: str) -> None:
        self.post("/api/generate", model=model, keep_alive=0)


@contextmanager
def serving(*arguments: object) -> Iterator[Service]:
    command = [sys.executable, "-m", "saguaro", "serve", *map(str, arguments), "--port", "0", "--no-log-requests"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr is not None
            url = next(found[1] for line in process.stderr if (found := re.search(r"Serving .* on (\S+)", line)))
            threading.Thread(target=process.stderr.read, daemon=True).start()
            yield Service(psutil.Process(process.pid), url)
        finally:
            process.terminate()
            process.wait()


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def in_turns(turns: int, **contestants: Callable[[], float]) -> Figures:
    """The median of each, after one turn to warm up."""
    runs = [{name: run() for name, run in contestants.items()} for _ in range(turns + 1)][1:]
    return {name: round(median(own[name] for own in runs), 3) for name in contestants}


def embedding(options: argparse.Namespace) -> Figures:
    from sentence_transformers import CrossEncoder, SentenceTransformer

    texts = [str(text) for file in options.prompts for text in read_prompts(file)[:48]]
    texts = [text[:600] for text in texts]
    embedder, reranker = SentenceTransformer(EMBEDDER), CrossEncoder(RERANKER)
    with serving(EMBEDDER, RERANKER) as service, ThreadPoolExecutor(16) as threads:
        client = openai.OpenAI(base_url=f"{service.url}/v1", api_key="none")

        def embed(given: str | list[str]) -> object:
            return client.embeddings.create(model=EMBEDDER, input=given)

        return in_turns(
            3,
            their_embedding_s=lambda: timed(lambda: embedder.encode(texts)),
            one_request_s=lambda: timed(lambda: embed(texts)),
            a_request_each_s=lambda: timed(lambda: list(threads.map(embed, texts))),
            their_rerank_s=lambda: timed(lambda: reranker.rank("Why?", texts)),
            rerank_s=lambda: timed(lambda: service.post("/v1/rerank", model=RERANKER, query="Why?", documents=texts)),
        )


def decoding(options: argparse.Namespace) -> Figures:
    model = options.models[0]

    def speed(service: Service) -> float:
        body = {"model": model, "prompt": "Once", "max_tokens": 32, "ignore_eos": True, "stream": True, "seed": 0}
        with service.http.stream("POST", "/v1/completions", json=body) as reply:
            times = [time.perf_counter() for line in reply.iter_lines() if line.startswith("data: {")]
        return 31 / (times[-1] - times[0])

    with serving(model, "--mode", "ar") as alone, serving(*options.models[:2], "--mode", "ar") as shared:
        shared.http.get("/v1/models")
        figures = in_turns(10, alone=lambda: speed(alone), behind_the_front=lambda: speed(shared))
        with ThreadPoolExecutor(2) as threads:

            def both(each: Callable[..., Iterator[object]]) -> float:
                return timed(lambda: list(each(lambda name: shared.complete(name, "Once", 32), options.models[:2])))

            return figures | in_turns(5, two_in_a_row_s=lambda: both(map), two_at_once_s=lambda: both(threads.map))


def switching(options: argparse.Namespace) -> Figures:
    model, other = options.models[:2]

    def start() -> float:
        begun = time.perf_counter()
        with serving(model) as alone:
            alone.complete(model, "Once", 1)
            return time.perf_counter() - begun

    def switch() -> float:
        shared.complete(other, "Once", 1)
        taken_s = timed(lambda: shared.complete(model, "Once", 1))
        if len(shared.http.get("/api/ps").json()["models"]) > 1:
            raise SystemExit("both models fit; lower --memory-for-one")
        return taken_s

    with serving(model, other, "--max-memory", options.memory_for_one, "--max-model-len", 1024) as shared:
        shared.http.get("/v1/models")
        return in_turns(3, lone_start_s=start, switch_s=switch)


def memory(options: argparse.Namespace) -> Figures:
    chooser = random.Random(0)
    requests = [(chooser.choice(options.models), seed) for seed in range(200)]
    solo: dict[int, Any] = {}
    for model in options.models:
        seeds = [seed for name, seed in requests if name == model]
        with LLM(model, mode="ar") as llm:
            params = [SamplingParams(seed=seed, max_tokens=4, ignore_eos=True) for seed in seeds]
            solo |= dict(zip(seeds, llm.generate(["Once"] * len(seeds), params), strict=True))
    flags = ("--max-memory", options.memory_for_two, "--max-model-len", 1024)
    with serving(*options.models, *flags) as service, ThreadPoolExecutor(64) as threads:
        start_bytes = service.process.memory_info().rss
        service.http.get("/v1/models")
        replies = [threads.submit(service.complete, model, "Once", 4, seed=seed) for model, seed in requests]
        peak_bytes = most_loaded = 0
        while not all(reply.done() for reply in replies):
            peak_bytes = max(peak_bytes, resident_bytes(service.process))
            most_loaded = max(most_loaded, len(service.http.get("/api/ps").json()["models"]))
            time.sleep(0.1)
        for model in options.models:
            service.unload(model)
        texts = [reply.result()["choices"][0]["text"] for reply in replies]
        return {
            "as_solo": sum(text == solo[seed].outputs[0].text for seed, text in enumerate(texts)),
            "most_loaded": most_loaded,
            "peak_gb": round(peak_bytes / 1e9, 2),
            "start_mb": start_bytes >> 20,
            "end_mb": resident_bytes(service.process) >> 20,
        }


def restart(options: argparse.Namespace) -> Figures:
    model = options.models[0]
    prompt, other = (random.Random(seed).choices(range(100, 20000), k=4000) for seed in range(2))
    figures, texts = {}, set()
    with tempfile.TemporaryDirectory() as folder:
        for name in ("cold_s", "after_a_stop_s", "after_a_kill_s"):
            with serving(model, "--prompt-cache", folder) as service:
                figures[name] = round(timed(lambda: service.complete(model, prompt, 1)), 2)
                texts.add(service.complete(model, prompt, 16, seed=0)["choices"][0]["text"])
                if name == "after_a_stop_s":
                    _kill_during_a_write(service, folder, lambda: service.complete(model, other, 1))
    return figures | {"same_text": len(texts) == 1}


def _kill_during_a_write(service: Service, folder: str, work: Callable[[], object]) -> None:
    def is_writing() -> bool:
        links = Path(f"/proc/{service.process.pid}/fd").iterdir()
        return any(str(link.resolve()).startswith(f"{folder}/saguaro-prompts/") for link in links)

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(work)
        while not is_writing():
            assert not running.done()
            time.sleep(0.002)
        service.process.kill()


PARTS = {part.__name__: part for part in (embedding, decoding, switching, memory, restart)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs=3, help="of about one size")
    parser.add_argument("--prompts", type=Path, nargs="+", required=True)
    parser.add_argument("--memory-for-one", type=float, default=3.2, help="GB in which only one of the first two fits")
    parser.add_argument("--memory-for-two", type=float, default=4.6)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    for name in options.only:
        print(json.dumps({name: PARTS[name](options)}), flush=True)


if __name__ == "__main__":
    main()
