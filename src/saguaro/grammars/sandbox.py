"""Does the work on a new grammar in a child process, under bounds on memory, stack and processor time.

A few kilobytes of schema can make llguidance overflow its stack or take gigabytes, and either ends the process. Here
that is the child's, and the grammar is refused. sandbox_process.py is the child's side.

The children keep nothing of a task, so all engines of a process share them, and the answers that they have given.
"""

import atexit
import contextlib
import hashlib
import json
import os
import selectors
import signal
import subprocess
import sys
import threading
import time
from collections import OrderedDict
from typing import Any, Literal, NamedTuple

from saguaro.cancellation import checkpoint
from saguaro.errors import OptionError

# The bounds of one task. A schema of 2,000 properties takes a tenth of the time and of the memory.
MAX_CPU_S = 1.0
MAX_BYTES = 256 << 20
STACK_BYTES = 6 << 20
# A child that has grown by this much is replaced, so that the memory comes back.
LARGE_BYTES = 16 << 20
MAX_CHILDREN = 4
MAX_CACHED_BYTES = 4 << 20
# A child that uses no processor time, such as a stopped one, is given up after this long.
_MAX_WAIT_S = 60.0
_POLL_S = 0.05
_ENTRY_BYTES = 200  # that the cache needs beside an answer's text

_TOO_DEEP = "its rules or references are nested too deeply"
_TOO_LARGE = f"compiling it takes more than {MAX_BYTES >> 20} MiB"
_CAUSES = {
    -signal.SIGPROF: f"compiling it takes more than {MAX_CPU_S:g} s",
    -signal.SIGABRT: _TOO_LARGE,
    -signal.SIGSEGV: _TOO_DEEP,
    -signal.SIGBUS: _TOO_DEEP,
}

Task = Literal["compile", "enforceable", "gbnf_to_lark"]


class Answer(NamedTuple):
    result: Any = None
    problem: str | None = None  # why there is no result
    peak_bytes: int = 0  # roughly what the task took


class _ChildLost(OptionError):
    """No bound ended it, so that says nothing about the grammar."""


class _Child:
    """It reads a task from each line of its input, and ends with that input."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.sandbox_process"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "RUST_BACKTRACE": "0"},
            process_group=0,  # Ctrl-C reaches the parent alone
        )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, question: bytes) -> bytes:
        """Returns the answer as JSON. If a bound has ended the child, that is the answer's problem."""
        questions, answers = self._process.stdin, self._process.stdout
        assert questions is not None and answers is not None
        with contextlib.suppress(BrokenPipeError):
            questions.write(question + b"\n")
            questions.flush()
        deadline_s = time.monotonic() + _MAX_WAIT_S
        with selectors.PollSelector() as selector:
            selector.register(answers, selectors.EVENT_READ)
            while not selector.select(_POLL_S):
                checkpoint()
                if time.monotonic() > deadline_s:
                    self._process.kill()
        line = answers.readline()
        if line.endswith(b"\n"):
            return line
        status = self._process.wait()
        if status not in _CAUSES:
            raise _ChildLost(f"the process that compiles grammars ended with status {status}")
        return json.dumps(Answer(problem=_CAUSES[status])).encode()

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError), self._process:
            self._process.kill()


class Sandbox:
    """Threads may share it. Its children start when they are first needed."""

    def __init__(self) -> None:
        self._reset()

    def run(self, task: Task, text: str) -> Answer:
        """Raises OptionError if the answer has a problem."""
        question = json.dumps([task, text]).encode()
        digest = hashlib.sha256(question).digest()
        line = self._answers.get(digest)
        if line is None:
            try:
                line = self._ask(question)
            except _ChildLost:
                line = self._ask(question)
            self._remember(digest, line)
        answer = Answer(*json.loads(line))
        if answer.problem is not None:
            raise OptionError(f"the schema or grammar cannot be used: {answer.problem}")
        return answer

    def warm_up(self) -> None:
        """Starts a child for the next task, unless one is waiting."""
        with self._lock:
            if not self._idle:
                self._idle.append(_Child())

    def close(self) -> None:
        """Ends the children that are waiting. A later task starts another."""
        with self._lock:
            while self._idle:
                self._idle.pop().close()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._turns = threading.Semaphore(MAX_CHILDREN)
        self._idle: list[_Child] = []
        self._answers: OrderedDict[bytes, bytes] = OrderedDict()  # by the question's digest, oldest first
        self._cached_bytes = 0

    def _ask(self, question: bytes) -> bytes:
        with self._turns:
            checkpoint()
            child = self._take_child()
            try:
                line = child.ask(question)
            except BaseException:
                child.close()
                raise
            if child.is_alive and Answer(*json.loads(line)).peak_bytes < LARGE_BYTES:
                with self._lock:
                    self._idle.append(child)
            else:
                child.close()
                self.warm_up()
            return line

    def _take_child(self) -> _Child:
        with self._lock:
            while self._idle:
                child = self._idle.pop()
                if child.is_alive:
                    return child
                child.close()
        return _Child()

    def _remember(self, digest: bytes, line: bytes) -> None:
        with self._lock:
            if digest not in self._answers:
                self._answers[digest] = line
                self._cached_bytes += _ENTRY_BYTES + len(line)
            while self._cached_bytes > MAX_CACHED_BYTES:
                _, oldest = self._answers.popitem(last=False)
                self._cached_bytes -= _ENTRY_BYTES + len(oldest)


sandbox = Sandbox()
atexit.register(sandbox.close)
# A fork must not share the pipes of its parent's children.
os.register_at_fork(after_in_child=sandbox._reset)
