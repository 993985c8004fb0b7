"""Many unruly clients, a small pool, and a speculator that keeps dying. SAGUARO_SOAK=5000 is the long form."""

import asyncio
import contextlib
import json
import os
import random

import httpx
import psutil
import pytest

from saguaro import SamplingParams
from tests.processes import wait_for
from tests.server.test_operation import COMPLETE, process

REQUESTS, CLIENTS = int(os.environ.get("SAGUARO_SOAK", 400)), 64
SCHEMA = {"json": {"type": "array", "items": {"type": "boolean"}}}


def make_case(rng):
    prompt = [rng.randrange(3)] * rng.choice([1, 20, 70]) + [rng.randrange(250) for _ in range(rng.randrange(9))]
    params = {
        "seed": rng.randrange(99),
        "max_tokens": rng.randrange(1, 60),
        "temperature": rng.choice([0, 1]),
        "n": rng.choice([1, 1, 2]),
    }
    return prompt, params | rng.choice(
        [{}, {}, {"stop": "e"}, {"frequency_penalty": 0.5}, {"structured_outputs": SCHEMA}]
    )


async def ask(http, rng, prompt, params):
    """The texts, or None if the client gave up or was rightly refused."""
    body, manner = {"prompt": prompt, **params}, rng.random()
    if manner < 0.1:
        assert (
            await http.post(COMPLETE, json=body | rng.choice([{"prompt": []}, {"top_p": 7}, {"n": "x"}]))
        ).status_code == 400
        return None
    with contextlib.suppress(*[TimeoutError] * (manner < 0.25)):
        async with asyncio.timeout(0.3 * rng.random() if manner < 0.25 else 120):
            if rng.random() < 0.5:
                return [choice["text"] for choice in (await http.post(COMPLETE, json=body)).json()["choices"]]
            texts = [""] * params["n"]
            async with http.stream("POST", COMPLETE, json=body | {"stream": True}) as response:
                async for line in response.aiter_lines():
                    for choice in json.loads(line[6:])["choices"] if line.startswith("data: {") else []:
                        texts[choice["index"]] += choice["text"]
            return texts
    return None


@pytest.mark.timeout(1800)
def test_soak(target, draft, plain, tmp_path):
    rng = random.Random(0)
    cases = [make_case(rng) for _ in range(150)]
    solo = [
        [output.text for output in plain.generate(prompt, SamplingParams(**params))[0].outputs]
        for prompt, params in cases
    ]
    flags = ["--draft", draft, "--mode", "ssd", "--lookahead", 3, "--cache-budget", 3, "--kv-cache-tokens", 768]
    numbers, memory, checked = iter(range(REQUESTS)), [], []

    def strike(parent, blow):
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in parent.children():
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
                case = rng.randrange(len(cases))
                if (texts := await ask(http, rng, *cases[case])) is not None:
                    assert texts == solo[case]
                    checked.append(case)

    async def crowd(*arguments):
        await asyncio.gather(*(client(*arguments) for _ in range(CLIENTS)))

    with process(tmp_path / "log", target, *flags) as (server, served):
        asyncio.run(crowd(served.url, psutil.Process(server.pid)))
        body = {"prompt": "a", "max_tokens": 60, "ignore_eos": True}
        wait_for(
            lambda: served.http.post(COMPLETE, json=body).json()["metrics"]["speculative_decoding"]["cache_hits"], 180
        )
        served.wait_until_all_is_free()
        assert served.metrics()["vllm:num_preemptions_total"] > 0
    assert len(checked) > 0.7 * REQUESTS
    assert memory[-1] - memory[5] < 8e6, memory
    assert "speculator failed" in (tmp_path / "log").read_text()
    assert "Traceback" not in (tmp_path / "log").read_text()
