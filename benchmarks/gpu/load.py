"""Clients that keep a server busy with streamed completions, and what they see of it."""

import asyncio
import json
import time
from collections.abc import Iterator, Mapping
from statistics import median
from typing import Any, NamedTuple

import httpx

from benchmarks.gpu.results import Row

_TIMEOUT_S = 120


class Reply(NamedTuple):
    first_token_s: float  # since the request was sent
    whole_s: float
    tokens: int


def measure(url: str, body: Mapping[str, Any], concurrency: int, count: int) -> Row:
    """Sends `count` requests, with `concurrency` of them open at a time. Reading the prompts counts."""
    return asyncio.run(_measure(url, body, concurrency, count))


async def _measure(url: str, body: Mapping[str, Any], concurrency: int, count: int) -> Row:
    seeds = iter(range(count))
    limits = httpx.Limits(max_connections=concurrency)
    # The server is on loopback, so no proxy of the host's applies.
    async with httpx.AsyncClient(base_url=url, timeout=_TIMEOUT_S, limits=limits, trust_env=False) as client:
        start_s = time.perf_counter()
        by_client = await asyncio.gather(*(_one_after_another(client, body, seeds) for _ in range(concurrency)))
        elapsed_s = time.perf_counter() - start_s
    replies = [reply for own in by_client for reply in own]
    return {
        "requests": len(replies),
        "tokens_per_second": sum(reply.tokens for reply in replies) / elapsed_s,
        "median_first_token_ms": 1000 * median(reply.first_token_s for reply in replies),
        "slowest_first_token_ms": 1000 * max(reply.first_token_s for reply in replies),
        "median_ms_per_token": 1000 * median((one.whole_s - one.first_token_s) / (one.tokens - 1) for one in replies),
    }


async def _one_after_another(client: httpx.AsyncClient, body: Mapping[str, Any], seeds: Iterator[int]) -> list[Reply]:
    return [await _complete(client, {**body, "seed": seed}) for seed in seeds]


async def _complete(client: httpx.AsyncClient, body: dict[str, Any]) -> Reply:
    streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
    arrivals = []
    last: dict[str, Any] = {}
    start_s = time.perf_counter()
    async with client.stream("POST", "/v1/completions", json=streamed) as response:
        if response.is_error:
            raise RuntimeError(f"the server answered {response.status_code}: {(await response.aread()).decode()}")
        async for line in response.aiter_lines():
            if line.startswith("data: {"):
                arrivals.append(time.perf_counter() - start_s)
                last = json.loads(line.removeprefix("data: "))
    tokens = (last.get("usage") or {}).get("completion_tokens")
    if tokens != body["max_tokens"]:
        raise RuntimeError(f"a reply did not have its {body['max_tokens']} tokens; it ended with {last}")
    return Reply(arrivals[0], arrivals[-1], tokens)
