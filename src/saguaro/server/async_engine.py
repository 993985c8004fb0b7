"""Runs the engine in a thread of its own, and passes what it makes to the event loop."""

import asyncio
import logging
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from saguaro.engine.loop import Engine
from saguaro.engine.sequence import Client, Sequence
from saguaro.rounds import Round
from saguaro.server.metrics import Metrics
from saguaro.server.refusal import Refusal

logger = logging.getLogger(__name__)

# An idle engine looks after its speculator this often.
_IDLE_S = 0.2


@dataclass(frozen=True)
class Update:
    """What is new in one sequence. The other thread may read the sequence up to here, since that part is final."""

    index: int
    text: str
    text_start: int
    tokens: range  # of the output
    finished: bool
    round: Round


class Job:
    """The sequences of one HTTP request. One that does not stream gets a single update for each."""

    def __init__(self, sequences: list[Sequence], streams: bool) -> None:
        self.sequences, self.streams = sequences, streams
        self._updates: asyncio.Queue[Update | Refusal] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()

    def post(self, news: Update | Refusal) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._updates.put_nowait, news)

    async def next_update(self) -> Update:
        news = await self._updates.get()
        if isinstance(news, Refusal):
            raise news
        return news


@dataclass
class _Follower:
    job: Job
    index: int
    characters: int = 0  # passed on so far
    tokens: int = 0


class AsyncEngine:
    def __init__(self, engine: Engine, metrics: Metrics, max_sequences: int, on_death: Callable[[], None]) -> None:
        self._engine, self._metrics, self._on_death = engine, metrics, on_death
        self._max_sequences = max_sequences
        self._admitted = 0  # the event loop's count
        self._orders: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._followers: dict[Sequence, _Follower] = {}
        self.is_dead = False
        self.speculator = engine.speculator.poll()
        engine.observers += [self, metrics]
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def check_room(self, sequences: int) -> None:
        if sequences > self._max_sequences:
            raise Refusal(400, f"this server holds at most {self._max_sequences} sequences; see --max-queue", "n")
        if self._admitted + sequences > self._max_sequences:
            raise Refusal(429, "the queue is full; try again soon", code="queue_full")

    def submit(self, job: Job) -> None:
        self.check_room(len(job.sequences))
        self._admitted += len(job.sequences)
        self._orders.put(partial(self._add, job))

    def release(self, job: Job) -> None:
        """Once for each job that was submitted. What has not finished is aborted."""
        self._admitted -= len(job.sequences)
        self._orders.put(partial(self._abort, job))

    def close(self) -> None:
        self._orders.put(None)
        self._thread.join()

    def observe(self, round: Round) -> None:
        self._round = round

    def _run(self) -> None:
        while self._take_orders():
            try:
                if self._engine.is_busy and not self.is_dead:
                    for sequence in self._engine.step():
                        self._pass_on(sequence)
                self.speculator = self._engine.speculator.poll()
                self._metrics.gauge(self._engine.scheduler, self.speculator)
            except Exception:
                logger.exception("The engine failed.")
                self.is_dead = True
                self._on_death()
            while self.is_dead and self._followers:
                self._followers.popitem()[1].job.post(Refusal(500, "the engine failed, and the server is stopping"))

    def _take_orders(self) -> bool:
        """Says whether to go on."""
        wait = self.is_dead or not self._engine.is_busy
        try:
            while (order := self._orders.get(wait, _IDLE_S)) is not None:
                order()
                wait = False
        except queue.Empty:
            return True
        return False

    def _add(self, job: Job) -> None:
        client = Client()
        for index, sequence in enumerate(job.sequences):
            sequence.client = client
            self._followers[sequence] = _Follower(job, index)
            self._engine.add(sequence)

    def _abort(self, job: Job) -> None:
        for sequence in job.sequences:
            if self._followers.pop(sequence, None):
                self._engine.abort(sequence)
                self._metrics.finished(sequence)

    def _pass_on(self, sequence: Sequence) -> None:
        own, finished = self._followers[sequence], sequence.finish_reason is not None
        tokens = len(sequence.tokens) - len(sequence.prompt)
        if finished:
            del self._followers[sequence]
            self._metrics.finished(sequence)
        if sequence.finish_reason == "error":
            # Not a 500, which clients would try again to no purpose.
            own.job.post(Refusal(422, str(sequence.stop_reason), code="generation_failed"))
        elif finished or (own.job.streams and tokens > own.tokens):
            text = sequence.transcript.text[own.characters : sequence.transcript.settled]
            own.job.post(Update(own.index, text, own.characters, range(own.tokens, tokens), finished, self._round))
            own.characters, own.tokens = own.characters + len(text), tokens
