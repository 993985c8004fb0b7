"""Prometheus metrics. Those that vLLM also has carry its names, so that its dashboards and benchmark read them."""

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from saguaro.engine.scheduler import Scheduler
from saguaro.engine.sequence import Sequence
from saguaro.rounds import Round
from saguaro.speculation.speculator import Status

_SECONDS = [scale * 10.0**power for power in range(-3, 4) for scale in (1, 2.5, 5)]
_TOKENS = [scale * 10**power for power in range(6) for scale in (1, 2, 5)]
_COUNTERS = {
    "vllm:spec_decode_num_drafts": "Proposals that were verified.",
    "vllm:spec_decode_num_draft_tokens": "Their tokens.",
    "vllm:spec_decode_num_accepted_tokens": "Those accepted, without the bonus token.",
    "vllm:prompt_tokens": "Prompt tokens of finished sequences.",
    "vllm:generation_tokens": "Output tokens of finished sequences.",
    "vllm:prefix_cache_queries": "Prompt tokens looked up in the prefix cache.",
    "vllm:prefix_cache_hits": "Those found.",
    "vllm:num_preemptions": "Sequences that had to give up their pages.",
    "saguaro:speculation_cache_hits": "Outcomes that had been drafted ahead.",
    "saguaro:speculation_cache_misses": "Outcomes that had not.",
    "saguaro:draft_wait_seconds": "Time that the verifier waited for proposals.",
    "saguaro:pass_seconds": "Time in the target's passes, with their sampling.",
}
_GAUGES = {
    "vllm:num_requests_running": "Sequences in the batch.",
    "vllm:num_requests_waiting": "Sequences in the queue.",
    "vllm:kv_cache_usage_perc": "The share of the target's KV pages in use, from 0 to 1.",
    "saguaro:draft_kv_pages": "The draft's KV pages in use.",
    "saguaro:speculator_ready": "1 unless the speculator is restarting or absent.",
}
_HISTOGRAMS = {
    "vllm:time_to_first_token_seconds": "From arrival to the first token.",
    "vllm:inter_token_latency_seconds": "A round of decoding.",
    "vllm:request_time_per_output_token_seconds": "Decoding time for each token after the first.",
    "vllm:e2e_request_latency_seconds": "From arrival to the last token.",
    "vllm:request_queue_time_seconds": "From arrival to admission.",
    "vllm:request_prompt_tokens": "The length of a prompt.",
    "vllm:request_generation_tokens": "The length of an output.",
}


class Metrics:
    def __init__(self, model: str) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._labels, names = (model, "0"), ("model_name", "engine")
        self._own: dict[str, Any] = {}
        for kind, described in ((Counter, _COUNTERS), (Gauge, _GAUGES), (Histogram, _HISTOGRAMS)):
            for name, meaning in described.items():
                more: Any = {"buckets": _TOKENS if name.endswith("tokens") else _SECONDS} if kind is Histogram else {}
                self._own[name.partition(":")[2]] = kind(name, meaning, names, registry=registry, **more).labels(
                    *self._labels
                )
        self._by_position = Counter(
            "vllm:spec_decode_num_accepted_tokens_per_pos", "Acceptances.", (*names, "position"), registry=registry
        )
        self._ended = _ended(registry)

    def observe(self, round: Round) -> None:
        sequences = round.sequences
        self._count(
            spec_decode_num_drafts=sum(one.drafted > 0 for one in sequences),
            spec_decode_num_draft_tokens=sum(one.drafted for one in sequences),
            spec_decode_num_accepted_tokens=sum(one.accepted for one in sequences),
            speculation_cache_hits=sum(one.hit is True for one in sequences),
            speculation_cache_misses=sum(one.hit is False for one in sequences),
            draft_wait_seconds=round.proposed_s - round.asked_s,
            pass_seconds=round.verify_s,
            num_preemptions=round.preempted,
        )
        for position in range(max((one.depth for one in sequences), default=0)):
            self._by_position.labels(*self._labels, position).inc(sum(one.accepted > position for one in sequences))
        if sequences:
            self._record(inter_token_latency_seconds=round.end_s - round.start_s)

    def finished(self, sequence: Sequence) -> None:
        stats, prompt, output = sequence.stats, len(sequence.prompt), len(sequence.output)
        self._ended.labels(*self._labels, sequence.finish_reason).inc()
        if not output:
            return
        self._count(
            prompt_tokens=prompt,
            generation_tokens=output,
            prefix_cache_queries=prompt,
            prefix_cache_hits=sequence.cached,
        )
        self._record(
            time_to_first_token_seconds=stats.ttft_s,
            e2e_request_latency_seconds=stats.ttft_s + stats.decode_s,
            request_queue_time_seconds=sequence.queued_s,
            request_prompt_tokens=prompt,
            request_generation_tokens=output,
        )
        if output > 1:
            self._record(request_time_per_output_token_seconds=stats.decode_s / (output - 1))

    def gauge(self, scheduler: Scheduler, speculator: Status) -> None:
        self._own["num_requests_running"].set(len(scheduler.running))
        self._own["num_requests_waiting"].set(len(scheduler.waiting))
        self._own["kv_cache_usage_perc"].set(1 - scheduler.pool.free_pages / scheduler.pool.pages)
        self._own["draft_kv_pages"].set(speculator.held_pages)
        self._own["speculator_ready"].set(speculator.state == "ready")

    def _count(self, **amounts: float) -> None:
        for name, amount in amounts.items():
            self._own[name].inc(amount)

    def _record(self, **values: float) -> None:
        for name, value in values.items():
            self._own[name].observe(value)


class EncoderMetrics:
    """Of an embedding model or a reranker."""

    def __init__(self, model: str) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.running = 0  # requests
        labels, names = (model, "0"), ("model_name", "engine")
        tokens, running = "vllm:prompt_tokens", "vllm:num_requests_running"
        self._tokens = Counter(tokens, _COUNTERS[tokens], names, registry=registry).labels(*labels)
        Gauge(running, _GAUGES[running], names, registry=registry).labels(*labels).set_function(lambda: self.running)
        self._ended = _ended(registry).labels(*labels, "stop")

    def finished(self, tokens: int) -> None:
        self._tokens.inc(tokens)
        self._ended.inc()


def _ended(registry: CollectorRegistry) -> Counter:
    names = ("model_name", "engine", "finished_reason")
    return Counter("vllm:request_success", "Finished sequences.", names, registry=registry)
