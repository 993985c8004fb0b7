"""Runs the engine in a thread of its own, and passes what it makes to the event loop."""

import asyncio
import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial

from saguaro.codec.refusal import Refusal
from saguaro.engine.loop import Engine
from saguaro.engine.sequence import Client, Sequence
from saguaro.engine.stepper import Stepper, Update
from saguaro.rounds import Round
from saguaro.server.metrics import Metrics

logger = logging.getLogger(__name__)

# An idle engine looks after its speculator this often.
_IDLE_S = 0.2


class Submission:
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


class AsyncEngine:
    def __init__(
        self,
        engine: Engine,
        metrics: Metrics,
        max_sequences: int,
        on_death: Callable[[], None],
        turn: Callable[[], AbstractContextManager[object]],
    ) -> None:
        """Each round runs inside a `turn`."""
        self._turn = turn
        self._engine, self._metrics, self._on_death = engine, metrics, on_death
        self._max_sequences = max_sequences
        self._admitted = 0  # the event loop's count
        self._orders: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._stepper = Stepper(engine)
        self._running: set[Submission] = set()  # the engine thread's
        self.is_dead = False
        self.speculator = engine.speculator.poll()
        engine.observers += [self, metrics]
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def check_queue(self, sequences: int) -> None:
        if sequences > self._max_sequences:
            raise Refusal(400, f"this server holds at most {self._max_sequences} sequences; see --max-queue", "n")
        if self._admitted + sequences > self._max_sequences:
            raise Refusal(429, "the queue is full; try again soon", code="queue_full")

    def submit(self, submission: Submission) -> None:
        self.check_queue(len(submission.sequences))
        self._admitted += len(submission.sequences)
        self._orders.put(partial(self._add, submission))

    def release(self, submission: Submission) -> None:
        """Once for each submission. What has not finished is aborted."""
        self._admitted -= len(submission.sequences)
        self._orders.put(partial(self._abort, submission))

    async def between_rounds(self, action: Callable[[], None]) -> None:
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()

        def order() -> None:
            try:
                action()
                done.set_result(None)
            except OSError as error:
                done.set_exception(Refusal(500, str(error)))

        self._orders.put(order)
        await asyncio.wrap_future(done)

    def close(self) -> None:
        self._orders.put(None)
        self._thread.join()

    def observe(self, round: Round) -> None:
        self._round = round

    def _run(self) -> None:
        while self._take_orders():
            try:
                if self._engine.is_busy and not self.is_dead:
                    with self._turn():
                        self._stepper.step()
                self.speculator = self._engine.speculator.poll()
                self._metrics.gauge(self._engine.scheduler, self.speculator)
            except Exception:
                logger.exception("The engine failed.")
                self.is_dead = True
                self._on_death()
            while self.is_dead and self._running:
                self._running.pop().post(Refusal(500, "the engine failed, and the server is stopping"))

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

    def _add(self, submission: Submission) -> None:
        client = Client()
        for sequence in submission.sequences:
            sequence.client = client
        self._running.add(submission)
        self._stepper.add(submission.sequences, partial(self._pass_on, submission), submission.streams)

    def _abort(self, submission: Submission) -> None:
        if submission in self._running:
            self._running.remove(submission)
            for sequence in self._stepper.abort(submission.sequences):
                self._metrics.finished(sequence)

    def _pass_on(self, submission: Submission, update: Update) -> None:
        sequence = submission.sequences[update.index]
        if update.finished:
            self._metrics.finished(sequence)
        if sequence.finish_reason == "error":
            # Not a 500, which clients would try again to no purpose.
            submission.post(Refusal(422, str(sequence.stop_reason), code="generation_failed"))
        else:
            submission.post(replace(update, round=self._round))
