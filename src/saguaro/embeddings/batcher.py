"""Runs the inputs of all requests together, in a thread. Each request gets an equal share of every step."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import AbstractContextManager, nullcontext, suppress

from saguaro.arrays import Floats
from saguaro.embeddings.encoder import Encoder, Input
from saguaro.errors import SaguaroError

# A request that comes during a step waits for about this many tokens of others.
_STEP_TOKENS = 4096
# A batch is padded to its longest input, so one that is shorter than this share of it starts another batch.
_LENGTH_SHARE = 0.75
# A smaller batch than this leaves the processor idle, so it takes any input.
_MIN_BATCH_TOKENS = 256


class _Job:
    def __init__(self, inputs: Sequence[Input]) -> None:
        self.inputs = inputs
        self.unstarted = deque(sorted(range(len(inputs)), key=lambda index: len(inputs[index].tokens)))
        self.results: dict[int, Floats] = {}
        self.future: Future[list[Floats]] = Future()


_Item = tuple[_Job, int]


class Batcher:
    def __init__(self, encoder: Encoder, turn: Callable[[], AbstractContextManager[object]] = nullcontext) -> None:
        self.encoder = encoder
        self._turn = turn
        self._jobs: deque[_Job] = deque()
        self._changed = threading.Condition()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="encoder", daemon=True)
        self._thread.start()

    def submit(self, inputs: Sequence[Input]) -> Future[list[Floats]]:
        """Cancelling the future drops the inputs that have not run."""
        job = _Job(inputs)
        with self._changed:
            if self._is_closed:
                raise SaguaroError("this model is closed")
            self._jobs.append(job)
            self._changed.notify()
        return job.future

    def close(self) -> None:
        """Finishes what has been submitted."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs or self._is_closed)
                if not self._jobs:
                    return
                step = self._take_step()
            for batch in _batches(step):
                self._run_batch(batch)

    def _take_step(self) -> list[_Item]:
        step: list[_Item] = []
        tokens = 0
        while self._jobs and tokens < _STEP_TOKENS:
            job = self._jobs.popleft()
            if not job.inputs:
                job.future.set_result([])
            if job.unstarted and not job.future.done():
                step.append((job, job.unstarted.popleft()))
                tokens += _length(step[-1])
                self._jobs.append(job)
        return step

    def _run_batch(self, batch: list[_Item]) -> None:
        try:
            with self._turn():
                results = self.encoder.run([job.inputs[index] for job, index in batch])
        except Exception as error:  # whoever waits for these inputs gets it
            for job, _ in batch:
                with suppress(InvalidStateError):
                    job.future.set_exception(error)
            return
        for (job, index), result in zip(batch, results, strict=True):
            job.results[index] = result
            if len(job.results) == len(job.inputs):
                with suppress(InvalidStateError):  # it has been cancelled
                    job.future.set_result([job.results[place] for place in range(len(job.inputs))])


def _length(item: _Item) -> int:
    job, index = item
    return len(job.inputs[index].tokens) + 1


def _batches(step: list[_Item]) -> Iterator[list[_Item]]:
    left = sorted(step, key=_length, reverse=True)
    while left:
        longest = _length(left[0])
        similar = sum(_length(item) >= _LENGTH_SHARE * longest for item in left)
        count = max(similar, _MIN_BATCH_TOKENS // longest)
        yield left[:count]
        del left[:count]
