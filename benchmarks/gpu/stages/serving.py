"""The HTTP server on loopback, in each mode, under more and more clients."""

import multiprocessing
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.gpu import load
from benchmarks.gpu.engines import MODES, REPLAYED, SAMPLINGS, acceptance, replaying, settings_for
from benchmarks.gpu.results import Results, Row
from benchmarks.gpu.sizes import Size
from saguaro.bench.round_log import Recording
from saguaro.config import Settings
from saguaro.launch.assembly import Assembly
from saguaro.launch.models import ModelCache
from saguaro.server.one_model import TextServer
from saguaro.server.run import bind
from saguaro.server.settings import ListedModel, ServerSettings

_LOOPBACK = "127.0.0.1"


def run(size: Size, root: Path, results: Results) -> None:
    settings = settings_for(size.pairs[0], size, root, max(size.concurrencies))
    model_cache: ModelCache = {}
    # The clients have a process of their own, so that they do not take the interpreter's lock from the engine.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as clients:
        for mode in MODES:
            rows = partial(_time_serving, replace(settings, mode=mode), size, model_cache, clients)
            results.record(rows, model=size.pairs[0][0], mode=mode, sampling="sampled", **REPLAYED)


def _time_serving(settings: Settings, size: Size, model_cache: ModelCache, clients: Executor) -> Iterator[Row]:
    body = {"prompt": [1] * size.context, "max_tokens": size.tokens, **SAMPLINGS["sampled"]}
    with replaying(settings, model_cache) as parts:
        recording = Recording()
        parts.engine.observers.append(recording)
        with _served(parts) as url:
            # The first request compiles whatever kernels the start did not.
            clients.submit(load.measure, url, body | {"max_tokens": size.lookahead + 2}, 1, 1).result()
            for concurrency in size.concurrencies:
                recording.rounds.clear()
                seen = clients.submit(load.measure, url, body, concurrency, max(2, concurrency)).result()
                yield {"concurrency": concurrency, **seen, **acceptance(recording, settings.mode)}


@contextmanager
def _served(parts: Assembly) -> Iterator[str]:
    """Runs the server in a thread, and gives its address."""
    server = TextServer(parts, ListedModel("benchmark", {"model": parts.settings.model}), ServerSettings())
    with bind(_LOOPBACK, 0) as listener:
        # A client that comes before the server is up then waits for it.
        listener.listen()
        url = f"http://{_LOOPBACK}:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run_on, args=(listener,))
        thread.start()
        try:
            yield url
        finally:
            server.stop()
            thread.join()
