"""Decides which models are loaded. One loads at its first request, and leaves when it has idled or memory is short.

A worker is never stopped while it has requests. If it must make room, it is *retired*: it gets no new ones.
"""

import asyncio
import ctypes
import gc
import itertools
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import psutil

from saguaro.codec.refusal import Refusal
from saguaro.errors import OptionError
from saguaro.machine.hardware import available_memory_bytes
from saguaro.server.hosting.messages import Failed, Load, Needs, Ready, Room
from saguaro.server.hosting.worker import POLL_S, Worker
from saguaro.server.settings import ListedModel, ServerSettings

logger = logging.getLogger(__name__)

USUAL_KEEP_ALIVE_S = 300.0  # as in Ollama
# What a worker takes before it knows its needs, and so before another has left for it.
_STARTING_BYTES = 300 << 20
# A worker that takes longer than this to state its needs is downloading, and lets others load meanwhile.
_STARTING_S = 10.0
_SWEEP_S = 0.25
_SWEEPS_PER_MEMORY_CHECK = 8


class WorkerPool:
    def __init__(
        self,
        folder: Path,
        settings: ServerSettings,
        max_bytes: int | None,
        before_stop: Callable[[Worker], Awaitable[None]],
    ) -> None:
        """`folder` is private. `max_bytes` is for the front and all workers together."""
        self._folder = folder
        self._settings = settings
        self._before_stop = before_stop
        self._max_bytes = max_bytes and max_bytes - psutil.Process().memory_info().rss - _STARTING_BYTES
        if self._max_bytes is not None and self._max_bytes <= 0:
            raise OptionError("--max-memory leaves no room for a model; it is in GB, and the server itself takes 0.5")
        self.current: dict[str, Worker] = {}  # by the model's name, those that take requests
        self._starts: dict[Worker, asyncio.Task[None]] = {}  # every worker that has not been stopped
        self._stops: dict[Worker, asyncio.Task[None]] = {}
        self._one_load = asyncio.Lock()
        self._numbers = itertools.count()
        self.loads: Counter[str] = Counter()
        self.failures: Counter[str] = Counter()

    @property
    def loaded(self) -> list[Worker]:
        return [worker for worker in self._starts if worker.ready]

    @asynccontextmanager
    async def using(self, model: ListedModel, keep_alive_s: float | None) -> AsyncIterator[Worker]:
        worker = self.current.get(model.name)
        if worker is None or worker.has_ended:
            worker = self.current[model.name] = self._new_worker(model)
        given = (keep_alive_s, model.keep_alive_s, USUAL_KEEP_ALIVE_S)
        worker.keep_alive_s = next(seconds for seconds in given if seconds is not None)
        worker.requests += 1
        try:
            await asyncio.shield(self._starts[worker])
            yield worker
        finally:
            worker.requests -= 1
            worker.used_at = time.monotonic()

    async def unload(self, model: ListedModel) -> None:
        """At once if it is idle, and otherwise after its requests."""
        if worker := self.current.get(model.name):
            self._retire(worker)
            if worker.ready and not worker.requests:
                await asyncio.shield(self._stop(worker))

    async def sweep(self) -> None:
        """Runs until it is cancelled."""
        for count in itertools.count():
            await asyncio.sleep(_SWEEP_S)
            idle = self._idle()
            for worker in idle:
                if worker.has_ended or worker.idle_limit_s <= 0 or self._is_retired(worker):
                    self._stop(worker)
            is_due = idle and len(self.loaded) > 1 and not self._stops and count % _SWEEPS_PER_MEMORY_CHECK == 0
            if is_due and self._free_bytes() < 0:
                self._stop(idle[0])

    async def close(self) -> None:
        for start in self._starts.values():
            start.cancel()
        try:
            await asyncio.gather(*map(self._stop, list(self._starts)))
        finally:
            for worker in self._starts:
                worker.kill()

    def _new_worker(self, model: ListedModel) -> Worker:
        socket = self._folder / str(next(self._numbers))
        own = self._settings
        worker = Worker(Load(model, str(socket), str(self._folder), own.max_queue, own.logs_requests, self._max_bytes))
        self._starts[worker] = asyncio.create_task(self._start(worker))
        # Its clients may all have left, and asyncio would log an error that nobody has asked for.
        self._starts[worker].add_done_callback(lambda done: done.cancelled() or done.exception())
        return worker

    async def _start(self, worker: Worker) -> None:
        name = worker.model.name
        try:
            outcome = await self._load(worker)
        except OSError as error:
            outcome = Failed(f"its process could not start: {error}")
        if isinstance(outcome, Failed):
            self.failures[name] += 1
            logger.error("%s could not be loaded: %s", name, outcome.reason)
            self._stop(worker)
            raise Refusal(500, f"the model {name!r} could not be loaded: {outcome.reason}", code="model_load_failed")
        self.loads[name] += 1
        worker.ready = outcome
        worker.used_at = time.monotonic()

    async def _load(self, worker: Worker) -> Ready | Failed:
        async def granting(message: Needs | Ready | Failed) -> Ready | Failed:
            while isinstance(message, Needs):
                is_final = not await self._evict_for(message, worker)
                worker.needs = message if is_final else worker.needs
                child.send(Room(is_final))
                message = await child.receive()
            return message

        async with self._one_load:
            child = worker.start()
            first = asyncio.create_task(child.receive())
            await asyncio.wait([first], timeout=_STARTING_S)
            if first.done():
                return await granting(first.result())
        await first
        async with self._one_load:
            return await granting(first.result())

    async def _evict_for(self, needs: Needs, newcomer: Worker) -> bool:
        """If those needs do not fit, it has one model leave, and says whether any did."""
        while not needs.fits_card or needs.host_bytes > self._free_bytes(newcomer):
            lacks_only_card = needs.host_bytes <= self._free_bytes(newcomer)
            others = [own for own in self.loaded if not lacks_only_card or (own.ready and own.ready.card_bytes)]
            if not others:
                break
            if idle := [worker for worker in self._idle() if worker in others]:
                await asyncio.shield(self._stop(idle[0]))
                return True
            if not any(map(self._is_retired, others)):
                self._retire(min(others, key=lambda worker: worker.used_at))
            while all(worker.requests for worker in others):
                await asyncio.sleep(POLL_S)
            if any(worker not in self._starts for worker in others):
                return True
        return False

    def _idle(self) -> list[Worker]:
        """Those that are leaving anyway come first, and then the least recently used."""
        idle = (worker for worker in self.loaded if not worker.requests)
        return sorted(idle, key=lambda worker: (not self._is_retired(worker), worker.used_at))

    def _free_bytes(self, newcomer: Worker | None = None) -> int:
        """What is left once every other worker takes all that it has been granted."""
        held = {worker: worker.resident_bytes() for worker in self._starts if worker is not newcomer}
        unused = sum(max(0, worker.needs.host_bytes - size) for worker, size in held.items())
        free = available_memory_bytes() - unused - sum(worker.needs.mapped_bytes for worker in held)
        return free if self._max_bytes is None else min(free, self._max_bytes - unused - sum(held.values()))

    def _is_retired(self, worker: Worker) -> bool:
        return self.current.get(worker.model.name) is not worker

    def _retire(self, worker: Worker) -> None:
        if not self._is_retired(worker):
            del self.current[worker.model.name]

    def _stop(self, worker: Worker) -> asyncio.Task[None]:
        async def stop() -> None:
            if worker.ready:
                await self._before_stop(worker)
                logger.info("%s %s.", worker.model.name, "has crashed" if worker.has_ended else "is unloaded")
            await worker.stop()
            del self._starts[worker], self._stops[worker]
            if not self._starts:
                _release_unused_memory()

        self._retire(worker)
        if worker not in self._stops:
            self._stops[worker] = asyncio.create_task(stop())
        return self._stops[worker]


def _release_unused_memory() -> None:
    """glibc keeps what a burst of requests has freed, unless it is asked. Other C libraries have no such call."""
    gc.collect()
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
