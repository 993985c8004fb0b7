import threading
from contextlib import contextmanager, suppress

import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from saguaro import SaguaroError
from saguaro.config import Settings
from saguaro.launch.assembly import assemble
from saguaro.server import run
from saguaro.server.one_model import TextServer
from saguaro.server.settings import ListedModel, ServerSettings
from tests import tiny
from tests.chat import templates
from tests.processes import wait_for
from tests.server.protocols import PROTOCOLS


class Served:
    """A server in a thread of this process, so that a test can reach into its engine."""

    def __init__(self, url, parts=None):
        self.url, self.parts = url, parts
        self.http = httpx.Client(base_url=url, timeout=60, trust_env=False)
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)

    def metrics(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        totals = {}
        for sample in (sample for family in families for sample in family.samples):
            totals[sample.name] = totals.get(sample.name, 0) + sample.value
        return totals

    def wait_until_all_is_free(self):
        names = (
            "vllm:num_requests_running",
            "vllm:num_requests_waiting",
            "vllm:kv_cache_usage_perc",
            "saguaro:draft_kv_pages",
        )
        wait_for(lambda: not any(map(self.metrics().get, names)), 20)


@contextmanager
def serving(settings, listed=None, **site):
    with run.bind("127.0.0.1", 0) as listener, assemble(settings) as parts:
        listener.listen()
        server, served = (
            TextServer(parts, ListedModel("tiny", vars(settings), **listed or {}), ServerSettings(**site)),
            Served(f"http://127.0.0.1:{listener.getsockname()[1]}", parts),
        )

        def serve():
            with suppress(SaguaroError):
                server.run_on(listener)

        served.thread = threading.Thread(target=serve)
        served.thread.start()
        try:
            yield served
        finally:
            server.stop()
            served.thread.join()


@pytest.fixture(scope="package")
def served(target, draft):
    with serving(Settings(target, draft, mode="ssd", lookahead=3, max_num_seqs=8), max_queue=8) as served:
        yield served


@pytest.fixture
def client(served):
    return served.client


@pytest.fixture
def says(served, monkeypatch):
    """Makes the model's next answers this text."""
    return lambda text: tiny.recite(served.parts, text, monkeypatch)


@pytest.fixture(params=PROTOCOLS)
def protocol(request, served):
    return request.param(served.url)


@pytest.fixture
def prompts(served, monkeypatch):
    """The texts that the model is given, under a template with tools and reasoning."""
    tokenizer, seen = served.parts.input_processor.tokenizer, []
    monkeypatch.setattr(tokenizer.wrapped, "chat_template", templates.HERMES)
    add = served.parts.engine.add
    monkeypatch.setattr(served.parts.engine, "add", lambda one: (seen.append(tokenizer.decode(one.prompt)), add(one)))
    return seen


@pytest.fixture
def rendered(served, monkeypatch):
    """Gives the prompt that a request to a route that counts tokens comes to, however long it is."""
    tokenizer, template, seen = served.parts.input_processor.tokenizer, served.parts.input_processor.template, []
    monkeypatch.setattr(tokenizer.wrapped, "chat_template", templates.HERMES)
    render = template.render
    monkeypatch.setattr(template, "render", lambda *given: (seen.append(render(*given)), seen[-1])[1])

    def prompt(path, **body):
        response = served.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return seen[-1].text

    return prompt
