"""The metrics of all workers as one page. A model's counts go on from where they were when it last left."""

import asyncio
from collections.abc import Iterable, Iterator
from weakref import WeakSet

import httpx
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from saguaro.server.hosting.pool import WorkerPool
from saguaro.server.hosting.worker import Worker
from saguaro.server.settings import ListedModel

_PATIENCE_S = 5.0


class AllMetrics:
    def __init__(self) -> None:
        self._past: list[Metric] = []  # of the workers that have left
        self._counted: WeakSet[Worker] = WeakSet()  # those of them that are still stopping

    async def keep(self, worker: Worker) -> None:
        """Before a worker stops."""
        counts = [family for family in await _scrape(worker) if family.type in ("counter", "histogram")]
        self._past = _summed([*self._past, *counts])
        self._counted.add(worker)

    async def page(self, models: list[ListedModel], pool: WorkerPool) -> bytes:
        workers = pool.loaded
        scraped = await asyncio.gather(*map(_scrape, workers))
        live = [one for worker, own in zip(workers, scraped, strict=True) if worker not in self._counted for one in own]
        registry = CollectorRegistry(auto_describe=False)
        ProcessCollector(registry=registry)
        registry.register(_Fixed([*_summed([*self._past, *live]), *_of_pool(models, pool)]))
        return generate_latest(registry)


class _Fixed(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


async def _scrape(worker: Worker) -> list[Metric]:
    """Only the metrics that name their model."""
    try:
        text = (await worker.http.get("/metrics", timeout=_PATIENCE_S)).text
    except (httpx.HTTPError, RuntimeError):  # it has just been stopped
        return []
    return [family for family in text_string_to_metric_families(text) if ":" in family.name]


def _summed(families: Iterable[Metric]) -> list[Metric]:
    merged: dict[str, Metric] = {}
    totals: dict[tuple[str, str, tuple[tuple[str, str], ...]], float] = {}
    for family in families:
        merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
        for sample in family.samples:
            key = (family.name, sample.name, tuple(sample.labels.items()))
            totals[key] = totals.get(key, 0) + sample.value
    for (family_name, name, labels), total in totals.items():
        merged[family_name].add_sample(name, dict(labels), total)
    # The times at which counters were made cannot be added up.
    return [family for family in merged.values() if not family.name.endswith("_created")]


def _of_pool(models: list[ListedModel], pool: WorkerPool) -> Iterator[Metric]:
    labels = ["model_name"]
    loaded = GaugeMetricFamily("saguaro:model_loaded", "1 while the model is loaded.", labels=labels)
    memory = GaugeMetricFamily("saguaro:model_memory_bytes", "Resident, in its processes.", labels=labels)
    loads = CounterMetricFamily("saguaro:model_loads", "Times that it was loaded.", labels=labels)
    failures = CounterMetricFamily("saguaro:model_load_failures", "Times that it could not be.", labels=labels)
    for model in models:
        own = [worker for worker in pool.loaded if worker.model is model and not worker.has_ended]
        loaded.add_metric([model.name], bool(own))
        memory.add_metric([model.name], sum(worker.resident_bytes() for worker in own))
        loads.add_metric([model.name], pool.loads[model.name])
        failures.add_metric([model.name], pool.failures[model.name])
    yield from (loaded, memory, loads, failures)
