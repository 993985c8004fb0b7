"""A real server of several models, each in a process of its own."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import ollama
import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from saguaro import LLM, SamplingParams
from tests import tiny
from tests.models.test_gguf import write
from tests.ollama_store import pull
from tests.processes import SAGUARO, announced, is_gone, running, wait_for
from tests.server.conftest import Served

# A worker is granted 0.42 GB, and the front keeps about 0.4. So two tiny models fit, and three do not.
MAX_GB = 1.45


@pytest.fixture(scope="module")
def sources(oracle, target, draft, tmp_path_factory):
    blob = write(tiny.perturbed(oracle, 0.2), tmp_path_factory.mktemp("gguf") / "model.gguf")
    sources = {"first": target, "second": draft, "third:latest": str(blob)}
    for source in sources.values():  # so that no worker has to convert its weights
        LLM(source, mode="ar").close()
    return sources


@pytest.fixture(scope="module")
def front(sources, tmp_path_factory):
    folder = tmp_path_factory.mktemp("front")
    with open(sources["third:latest"], "rb") as file:
        pull(folder / "store", "registry.ollama.ai/library/third/latest", model=file.read(), system=b"Be dry.")
    (folder / "broken").mkdir()
    (folder / "models.toml").write_text(f"""
        [models.first]
        model = {json.dumps(sources["first"])}
        aliases = ["one"]
        prompt_cache = "prompts"
        [models.second]
        model = {json.dumps(sources["second"])}
        [models.broken]
    """)
    flags = ["--config", folder / "models.toml", "--ollama-models", "--max-memory", MAX_GB, "--mode", "ar"]
    environment = os.environ | {"OLLAMA_MODELS": str(folder / "store")}
    with running([*SAGUARO, "serve", *flags, "--port", 0], folder / "log", env=environment) as process:
        served = Served(announced(process, folder / "log", r"Serving .* on (\S+)"))
        served.process, served.ollama = psutil.Process(process.pid), ollama.Client(served.url, trust_env=False)
        yield served
        family = served.process.children(recursive=True)
        process.terminate()
        assert process.wait(60) == 0
        assert all(map(is_gone, family))
        assert "Traceback" not in (folder / "log").read_text()


def loaded(front):
    return {model.model for model in front.ollama.ps().models}


def complete(front, model, seed=0, prompt="the cactus", tokens=12, **more):
    body = {"ignore_eos": True, **more.pop("extra_body", {})}
    return front.client.completions.create(
        model=model, prompt=prompt, seed=seed, max_tokens=tokens, extra_body=body, **more
    )


def by_model(front, name):
    samples = (
        sample
        for family in text_string_to_metric_families(front.http.get("/metrics").text)
        for sample in family.samples
    )
    return {sample.labels["model_name"]: sample.value for sample in samples if sample.name == name}


def test_models_are_listed_without_being_loaded(front):
    assert [model.id for model in front.client.models.list()] == ["first", "one", "second", "broken", "third:latest"]
    assert front.client.models.retrieve("one").max_model_len == 1024
    assert all(model.size for model in front.ollama.list().models if model.model != "broken")
    assert front.http.post("/api/show", json={"model": "third"}).json()["system"] == "Be dry."
    with pytest.raises(openai.NotFoundError, match="not served here"):
        complete(front, "HuggingFaceTB/SmolLM2-135M-Instruct")
    assert "names no model" in front.http.post("/v1/completions", json={"prompt": "a"}).text
    assert loaded(front) == set()
    wait_for(lambda: not front.process.children())


def test_three_models_take_turns_in_the_room_for_two(front, sources):
    expected = {}
    for name, source in sources.items():
        with LLM(source, mode="ar") as llm:
            params = [SamplingParams(seed=seed, max_tokens=12, ignore_eos=True) for seed in range(6)]
            for seed, result in enumerate(llm.generate(["the cactus"] * 6, params)):
                expected[name, seed] = result.outputs[0].text

    def answer(key):
        text = complete(front, *key).choices[0].text
        assert len(loaded(front)) <= 2
        return text

    mixed = sorted(expected, key=lambda key: key[1])
    with ThreadPoolExecutor(12) as threads:
        failing = threads.submit(complete, front, "broken")
        assert dict(zip(mixed, threads.map(answer, mixed), strict=True)) == expected
    with pytest.raises(openai.InternalServerError, match=r"'broken' could not be loaded: .*config\.json"):
        failing.result()
    assert by_model(front, "vllm:generation_tokens_total") == dict.fromkeys(sources, 6 * 12)
    assert sum(by_model(front, "saguaro:model_loaded").values()) == 2
    assert by_model(front, "saguaro:model_load_failures_total")["broken"] == 1


def test_the_least_recently_used_leaves_and_finds_its_prompts_again(front):
    complete(front, "one", prompt="x" * 300)
    complete(front, "second")
    complete(front, "third")
    assert loaded(front) == {"second", "third:latest"}
    assert complete(front, "first", prompt="x" * 300).usage.prompt_tokens_details.cached_tokens == 288
    assert loaded(front) == {"first", "third:latest"}


def test_a_stream_outlasts_an_order_to_unload_and_a_leaving_client_is_aborted(front):
    with complete(front, "first", tokens=900, stream=True, n=64) as dropped:
        next(dropped)
    wait_for(lambda: not by_model(front, "vllm:num_requests_running")["first"])
    stream = complete(front, "first", tokens=900, stream=True)
    next(stream)
    assert front.ollama.generate("first", keep_alive=0).done_reason == "unload"
    assert list(stream)[-1].choices[0].finish_reason == "length"
    wait_for(lambda: "first" not in loaded(front))


def test_a_crash_costs_one_load_and_keep_alive_ends_every_process(front):
    assert front.ollama.generate("third", keep_alive=-1).done_reason == "load"
    [model] = front.ollama.ps().models
    assert model.expires_at.year == 2200 and model.size > 50e6
    [worker] = front.process.children()
    worker.send_signal(signal.SIGKILL)
    wait_for(lambda: not loaded(front))
    assert front.ollama.generate("third", "Hi", options={"num_predict": 2}, keep_alive="300ms").eval_count
    wait_for(lambda: not front.process.children())
    assert front.http.post("/api/generate", json={"model": "third", "keep_alive": "soon"}).status_code == 400
    assert httpx.get(f"{front.url}/health", trust_env=False).json()["models"]["first"] == {"status": "unloaded"}
