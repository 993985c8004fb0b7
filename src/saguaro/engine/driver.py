"""Runs the engine on behalf of callers who wait for text. Whichever thread is waiting takes the next round."""

import os
import signal
import threading
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from functools import partial

from saguaro.engine.input_processor import Request
from saguaro.engine.loop import Engine
from saguaro.engine.stepper import Stepper, Update
from saguaro.errors import SaguaroError


class Driver:
    def __init__(self, engine: Engine) -> None:
        self._stepper: Stepper | None = Stepper(engine)
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._abandoned: deque[Request] = deque()

    @property
    def is_inherited(self) -> bool:
        """Whether this is a fork's copy. The engine's threads and its speculator then belong to the parent."""
        return os.getpid() != self._process

    def finished(self, requests: list[Request]) -> Generator[Request, None, None]:
        """Runs the requests together, and yields each as soon as it is done."""
        ended: Counter[Request] = Counter()
        with closing(self._updates(requests, streams=False)) as updates:
            for request, _ in updates:
                ended[request] += 1
                if ended[request] == len(request.sequences):
                    yield request

    def pieces(self, request: Request) -> Generator[str, None, None]:
        """Runs a request of one sample, and yields its text as it settles."""
        with closing(self._updates([request], streams=True)) as updates:
            for _, update in updates:
                if update.text:
                    yield update.text

    def between_rounds(self, action: Callable[[], None]) -> None:
        with self._turn():
            action()

    def close(self) -> None:
        """Waits for the round in progress, and allows no more."""
        with self._lock:
            self._stepper = None

    def _updates(self, requests: list[Request], streams: bool) -> Generator[tuple[Request, Update], None, None]:
        """Runs the requests until they finish. Closing it aborts them."""
        arrived: deque[tuple[Request, Update]] = deque()  # from any thread's rounds
        unfinished = sum(len(request.sequences) for request in requests)

        def receive(request: Request, update: Update) -> None:
            arrived.append((request, update))

        try:
            with self._turn() as stepper:
                for request in requests:
                    stepper.add(request.sequences, partial(receive, request), streams)
            while unfinished:
                while not arrived:
                    with self._turn() as stepper:
                        if not arrived:
                            stepper.step()
                request, update = arrived.popleft()
                unfinished -= update.finished
                yield request, update
        finally:
            self._abandoned.extend(request for request in requests if not request.is_finished)
            # The garbage collector may end a stream in the middle of a round. The next turn aborts it then.
            if not self.is_inherited and self._lock.acquire(blocking=False):
                try:
                    self._abort_abandoned()
                finally:
                    self._lock.release()

    @contextmanager
    def _turn(self) -> Iterator[Stepper]:
        if self.is_inherited:
            raise SaguaroError("this LLM belongs to the process that this one was forked from; make a new one here")
        with self._lock, _interrupt_deferred():
            if self._stepper is None:
                raise SaguaroError("this LLM is closed")
            self._abort_abandoned()
            yield self._stepper

    def _abort_abandoned(self) -> None:
        while self._abandoned and self._stepper is not None:
            self._stepper.abort(self._abandoned.popleft().sequences)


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
