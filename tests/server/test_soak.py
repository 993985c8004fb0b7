"""Many unruly clients of every protocol, a small pool, and a speculator that keeps dying.

SAGUARO_SOAK=5000 is the long form.
"""

import asyncio
import contextlib
import json
import os
import random
from collections import Counter
from typing import Any, NamedTuple

import httpx
import psutil
import pytest

from saguaro import LLM, SamplingParams
from tests import tiny
from tests.families.cases import model_of
from tests.processes import wait_for
from tests.server.test_operation import CHAT, COMPLETE, process

REQUESTS, CLIENTS = int(os.environ.get("SAGUARO_SOAK", 200)), 64
LOOKAHEAD, TREE_NODES = 3, 8
SCHEMA = {"type": "array", "items": {"type": "boolean"}}
EXTRAS = {"stop": ["e"], "frequency_penalty": 0.5, "structured_outputs": {"json": SCHEMA}, "n": 2}


def renamed(params, **names):
    return {names.get(name, name): value for name, value in params.items() if name != "structured_outputs"}


class Completions:
    """A protocol writes a request's body. It reads a reply, or one event of a stream, as pairs of sample and text."""

    PATH, LACKS = COMPLETE, ()

    def body(self, prompt, params):
        return {"prompt": prompt, **params}

    def whole(self, reply):
        return [(choice["index"], choice["text"]) for choice in reply["choices"]]

    piece = whole


class ChatCompletions:
    PATH, LACKS = CHAT, ()

    def body(self, messages, params):
        return {"messages": messages, **params}

    def whole(self, reply):
        return [(choice["index"], choice["message"]["content"] or "") for choice in reply["choices"]]

    def piece(self, event):
        return [(choice["index"], choice["delta"].get("content") or "") for choice in event["choices"]]


class Responses:
    PATH, LACKS = "/v1/responses", ("stop", "n")

    def body(self, messages, params):
        body = {"input": messages, **renamed(params, max_tokens="max_output_tokens")}
        if "structured_outputs" in params:
            body["text"] = {"format": {"type": "json_schema", "name": "x", "schema": SCHEMA}}
        return body

    def whole(self, reply):
        return [(0, part["text"]) for item in reply["output"] for part in item["content"]]

    def piece(self, event):
        assert event["type"] != "response.failed", event
        return [(0, event["delta"])] if event["type"] == "response.output_text.delta" else []


class Messages:
    PATH, LACKS = "/v1/messages", ("frequency_penalty", "n")

    def body(self, messages, params):
        body = {"messages": messages, **renamed(params, stop="stop_sequences")}
        if "structured_outputs" in params:
            body["output_config"] = {"format": {"type": "json_schema", "schema": SCHEMA}}
        return body

    def whole(self, reply):
        return [(0, block["text"]) for block in reply["content"]]

    def piece(self, event):
        assert event["type"] != "error", event
        return [(0, event["delta"]["text"])] if event["type"] == "content_block_delta" else []


class Ollama:
    PATH, LACKS = "/api/chat", ("n",)

    def body(self, messages, params):
        options = {"top_k": 0, "top_p": 1} | renamed(params, max_tokens="num_predict")  # not Ollama's defaults
        body = {"messages": messages, "options": options}
        if "structured_outputs" in params:
            body["format"] = SCHEMA
        return body

    def whole(self, reply):
        return [(0, reply["message"]["content"])]

    piece = whole


PROTOCOLS = [Completions(), ChatCompletions(), Responses(), Messages(), Ollama()]


class Case(NamedTuple):
    protocol: Any
    prompt: list  # of tokens for a completion, and otherwise of messages
    params: dict
    solo: list  # each sample's text, from an engine that has no draft and nothing else to do


def make_case(rng, protocol, plain):
    params = {"seed": rng.randrange(99), "max_tokens": rng.randrange(1, 60), "temperature": rng.choice([0, 1])}
    params |= {name: value for name, value in EXTRAS.items() if name not in protocol.LACKS and rng.random() < 0.25}
    # Many prompts start alike, so that they share pages.
    tokens = [rng.randrange(3)] * rng.choice([1, 20, 70]) + [rng.randrange(90) for _ in range(rng.randrange(9))]
    if isinstance(protocol, Completions):
        [result] = plain.generate(tokens, SamplingParams(**params))
        return Case(protocol, tokens, params, [output.text for output in result.outputs])
    messages = [{"role": "user", "content": "".join(chr(ord("!") + token) for token in tokens)}]
    [result] = plain.chat(messages, SamplingParams(**params))
    return Case(protocol, messages, params, [output.message["content"] for output in result.outputs])


async def texts_of(http, case, streams):
    protocol, pieces = case.protocol, []
    body = protocol.body(case.prompt, case.params) | {"stream": streams}
    async with http.stream("POST", protocol.PATH, json=body) as response:
        content = await response.aread()
    assert response.status_code == 200, content
    if streams:
        # As bytes, since a text may hold characters that Unicode counts as the end of a line.
        for line in (line.removeprefix(b"data: ") for line in content.splitlines()):
            pieces += protocol.piece(json.loads(line)) if line.startswith(b"{") else []
    else:
        pieces = protocol.whole(json.loads(content))
    return ["".join(text for index, text in pieces if index == sample) for sample in range(len(case.solo))]


async def ask(http, rng, case):
    """The texts, or None if the client gave up or was rightly refused."""
    manner = rng.random()
    if manner < 0.1:
        prompt, params = rng.choice([(7, {}), (case.prompt, {"top_p": 7}), (case.prompt, {"max_tokens": "x"})])
        response = await http.post(case.protocol.PATH, json=case.protocol.body(prompt, case.params | params))
        assert response.status_code == 400
        return None
    with contextlib.suppress(*[TimeoutError] * (manner < 0.25)):
        async with asyncio.timeout(0.3 * rng.random() if manner < 0.25 else 120):
            return await texts_of(http, case, streams=rng.random() < 0.5)
    return None


@pytest.fixture(params=[pytest.param("dense", marks=pytest.mark.slow), "delta-net"])
def pair(request, oracle, tmp_path):
    """A target and its draft."""
    model = oracle if request.param == "dense" else model_of("qwen3.5, odd")
    return tiny.save(model, tmp_path / "target"), tiny.save(tiny.perturbed(model), tmp_path / "draft")


@pytest.mark.timeout(1800)
def test_soak(pair, tmp_path):
    (target, draft), rng = pair, random.Random(0)
    with LLM(target, enable_prefix_caching=False) as plain:
        cases = [make_case(rng, protocol, plain) for protocol in PROTOCOLS for _ in range(30)]
    flags = ["--draft", draft, "--mode", "ssd", "--lookahead", LOOKAHEAD, "--tree-nodes", TREE_NODES]
    flags += ["--cache-budget", 3, "--kv-cache-tokens", 768]
    numbers, memory, checked = iter(range(REQUESTS)), [], Counter()

    def strike(parent, blow):
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in parent.children():
                if "speculator" in " ".join(child.cmdline()):
                    blow(child)

    async def client(url, parent):
        async with httpx.AsyncClient(base_url=url, timeout=None, verify=False, trust_env=False) as http:
            for number in numbers:
                if number % (REQUESTS // 10) == 0:
                    memory.append(parent.memory_info().rss)
                if number == REQUESTS // 2 or (number > CLIENTS and rng.random() < 0.002):
                    # One that freezes while it starts is given up only after a minute, which the test would sit out.
                    is_up = (await http.get("/health")).json()["speculator"] == "ready"
                    strike(parent, psutil.Process.suspend if is_up and rng.random() < 0.6 else psutil.Process.kill)
                case = rng.choice(cases)
                if (texts := await ask(http, rng, case)) is not None:
                    assert texts == case.solo, case
                    checked[case.protocol] += 1

    async def crowd(*arguments):
        await asyncio.gather(*(client(*arguments) for _ in range(CLIENTS)))

    with process(tmp_path / "log", target, *flags) as (server, served):
        asyncio.run(crowd(served.url, psutil.Process(server.pid)))
        body = {"prompt": "a", "max_tokens": 60, "ignore_eos": True}
        wait_for(
            lambda: served.http.post(COMPLETE, json=body).json()["metrics"]["speculative_decoding"]["cache_hits"], 180
        )
        served.wait_until_all_is_free()
        metrics = served.metrics()
    assert metrics["vllm:num_preemptions_total"] > 0
    # No chain could have this many nodes.
    nodes, proposals = (metrics[f"vllm:spec_decode_num_{name}_total"] for name in ("draft_tokens", "drafts"))
    assert nodes > LOOKAHEAD * proposals
    assert checked.total() > 0.7 * REQUESTS
    assert all(checked[protocol] > 0.08 * REQUESTS for protocol in PROTOCOLS)
    assert memory[-1] - memory[5] < 8e6, memory
    assert "speculator failed" in (tmp_path / "log").read_text()
    assert "Traceback" not in (tmp_path / "log").read_text()
