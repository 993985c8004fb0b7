"""The things that are timed: our engine under some settings, or any OpenAI-compatible server."""

import json
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

import httpx

from saguaro.chat.template import Chat
from saguaro.engine.input_processor import Prompt
from saguaro.errors import SaguaroError
from saguaro.json_types import JsonObject
from saguaro.launch.assembly import Assembly
from saguaro.request import SamplingParams
from saguaro.results import Stats, ratio
from saguaro.rounds import Round
from saguaro.transport.remote import RemoteSpeculator


@dataclass(frozen=True)
class Trial:
    """Some prompts, sent at once."""

    texts: list[str]
    stats: list[Stats]
    wall_s: float
    error: str | None = None  # why these are not the contestant's true figures

    @property
    def decode_speed(self) -> float:
        """Tokens a second, from the first token of any prompt to the last of all."""
        start_s = min(stats.ttft_s for stats in self.stats)
        end_s = max(stats.ttft_s + stats.decode_s for stats in self.stats)
        return ratio(sum(stats.decoded_tokens for stats in self.stats), end_s - start_s)


class Contestant(Protocol):
    name: str
    hardware: str

    def run(self, prompts: Sequence[Prompt], params: SamplingParams) -> Trial: ...


class Local:
    """One of our own engines, in this process."""

    def __init__(self, name: str, parts: Assembly) -> None:
        self.name = name
        self.hardware = str(parts.layout)
        self.parts = parts
        self._error: str | None = None
        parts.engine.observers.append(self)

    def observe(self, round: Round) -> None:
        """An engine goes on without its speculator, and gives the same text. Only the figures would be wrong."""
        speculator = self.parts.engine.speculator
        if isinstance(speculator, RemoteSpeculator) and not speculator.is_ready:
            self._error = "its speculator failed, so some rounds had no draft"

    def run(self, prompts: Sequence[Prompt], params: SamplingParams) -> Trial:
        start = time.perf_counter()
        requests = self.parts.input_processor.requests(prompts, [params] * len(prompts))
        list(self.parts.driver.finished(requests))
        wall_s = time.perf_counter() - start
        results = [request.result() for request in requests]
        outputs = [result.outputs[0] for result in results]
        for output in outputs:
            if output.finish_reason == "error":
                self._error = str(output.stop_reason)
        return Trial([output.text for output in outputs], [result.stats for result in results], wall_s, self._error)


class Peer:
    """Timed from outside, by when its streamed chunks arrive."""

    def __init__(self, name: str, url: str, client: httpx.Client, reuse_prompts: bool = False) -> None:
        self.name = name
        self.hardware = "its own"
        self._client = client
        self._reuse = reuse_prompts
        with_scheme = url if "://" in url else f"http://{url}"
        self.url = with_scheme.rstrip("/").removesuffix("/v1") + "/v1"
        self._refuses_extras = False  # it has refused fields that are not OpenAI's
        try:
            self._model = client.get(f"{self.url}/models", timeout=10).raise_for_status().json()["data"][0]["id"]
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError) as error:
            raise SaguaroError(
                f"the peer at {url} does not list its models as an OpenAI server does: {error}"
            ) from None

    def run(self, prompts: Sequence[Prompt], params: SamplingParams) -> Trial:
        start = time.perf_counter()
        try:
            with ThreadPoolExecutor(len(prompts)) as pool:
                replies = list(pool.map(lambda prompt: self._complete(prompt, params), prompts))
        except (httpx.HTTPError, ValueError) as error:
            raise SaguaroError(f"the peer {self.name} failed: {error}") from None
        return Trial([text for text, _ in replies], [stats for _, stats in replies], time.perf_counter() - start)

    def _complete(self, prompt: Prompt, params: SamplingParams) -> tuple[str, Stats]:
        start = time.perf_counter()
        pieces = []
        times = []
        reported_tokens = None
        for chunk in self._chunks(prompt, params):
            if "error" in chunk:
                raise ValueError(chunk["error"])
            reported_tokens = (chunk.get("usage") or {}).get("completion_tokens", reported_tokens)
            for choice in chunk.get("choices") or []:
                delta = choice.get("delta") or {}
                if piece := choice.get("text") or delta.get("content") or delta.get("reasoning_content"):
                    pieces.append(piece)
                    times.append(time.perf_counter() - start)
        if not times:
            raise ValueError("it streamed no text")
        stats = Stats(
            decoded_tokens=(reported_tokens or len(times)) - 1, ttft_s=times[0], decode_s=times[-1] - times[0]
        )
        return "".join(pieces), stats

    def _chunks(self, prompt: Prompt, params: SamplingParams) -> Iterator[JsonObject]:
        body: JsonObject = {"messages": prompt.messages} if isinstance(prompt, Chat) else {"prompt": prompt}
        body |= {name: getattr(params, name) for name in ("max_tokens", "temperature", "top_p", "seed")}
        body |= {"model": self._model, "stream": True, "stream_options": {"include_usage": True}}
        # These give the peer the same work as us: the full length, no default filters, and the same prefix caching.
        extras = {"ignore_eos": True, "top_k": params.top_k, "min_p": params.min_p, "cache_prompt": self._reuse}
        url = f"{self.url}/chat/completions" if isinstance(prompt, Chat) else f"{self.url}/completions"
        strict = self._refuses_extras
        with self._client.stream("POST", url, json=body if strict else body | extras) as response:
            if response.is_success:
                events = (line[5:].strip() for line in response.iter_lines() if line.startswith("data:"))
                yield from (json.loads(event) for event in events if event != "[DONE]")
                return
            if strict or response.status_code not in (400, 422):
                raise ValueError(f"status {response.status_code}: {response.read().decode(errors='replace'):.300}")
        self._refuses_extras = True
        yield from self._chunks(prompt, params)
