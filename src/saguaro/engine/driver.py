"""Runs the engine on behalf of callers who wait for text. Whichever thread is waiting takes the next round."""

import _signal as signal  # type: ignore[import-not-found]  # the public module's enums cost 0.1 ms a round
import os
import threading
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import contextmanager

from saguaro.engine.input_processor import Request
from saguaro.engine.loop import Engine
from saguaro.engine.sequence import Sequence
from saguaro.errors import SaguaroError


class Driver:
    def __init__(self, engine: Engine) -> None:
        self._engine: Engine | None = engine
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._abandoned: deque[Request] = deque()
        # For each unfinished sequence: its request, and the queue in which its caller expects finished requests.
        self._requests: dict[Sequence, tuple[Request, deque[Request]]] = {}

    @property
    def is_inherited(self) -> bool:
        """Whether this is a fork's copy. The engine's threads and its speculator then belong to the parent."""
        return os.getpid() != self._process

    def finished(self, requests: list[Request]) -> Generator[Request, None, None]:
        """Runs the requests together, and yields each as soon as it is done."""
        with self._running(requests) as done:
            for _ in requests:
                while not done:
                    with self._turn() as engine:
                        if not done:
                            self._step(engine)
                yield done.popleft()

    def pieces(self, request: Request) -> Generator[str, None, None]:
        """Runs a request of one sample, and yields its text as it settles."""
        transcript = request.sequences[0].transcript
        shown = 0
        done = False
        with self._running([request]):
            while not done:
                with self._turn() as engine:
                    if shown == transcript.settled and not request.is_finished:
                        self._step(engine)
                    piece = transcript.text[shown : transcript.settled]
                    done = request.is_finished
                shown += len(piece)
                if piece:
                    yield piece

    def close(self) -> None:
        """Waits for the round in progress, and allows no more."""
        with self._lock:
            self._engine = None

    def _step(self, engine: Engine) -> None:
        ended = [self._requests.pop(sequence) for sequence in engine.step() if sequence.finish_reason]
        for request, done in dict(ended).items():
            if request.is_finished:
                done.append(request)

    @contextmanager
    def _running(self, requests: list[Request]) -> Iterator[deque[Request]]:
        done: deque[Request] = deque()
        try:
            with self._turn() as engine:
                for request in requests:
                    for sequence in request.sequences:
                        self._requests[sequence] = request, done
                        engine.add(sequence)
            yield done
        finally:
            self._abandoned.extend(request for request in requests if not request.is_finished)
            # The garbage collector may end a stream in the middle of a round. The next turn aborts it then.
            if not self.is_inherited and self._lock.acquire(blocking=False):
                try:
                    self._abort_abandoned()
                finally:
                    self._lock.release()

    @contextmanager
    def _turn(self) -> Iterator[Engine]:
        if self.is_inherited:
            raise SaguaroError("this LLM belongs to the process that this one was forked from; make a new one here")
        with self._lock, _interrupt_deferred():
            if self._engine is None:
                raise SaguaroError("this LLM is closed")
            self._abort_abandoned()
            yield self._engine

    def _abort_abandoned(self) -> None:
        while self._abandoned and self._engine is not None:
            for sequence in self._abandoned.popleft().sequences:
                self._requests.pop(sequence, None)
                self._engine.abort(sequence)


@contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """Lets a round finish before Ctrl-C takes effect, so that the engine stays usable. A second press does not wait."""
    usual = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(usual):
        yield
        return
    pressed: list[int] = []

    def note(number: int, frame: object) -> None:
        signal.signal(signal.SIGINT, usual)
        pressed.append(number)

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
    if pressed:
        usual(signal.SIGINT, None)
