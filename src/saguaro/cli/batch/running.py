"""Runs jobs together. One that fails does not stop the others."""

from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING

from saguaro.cli.batch.job import Job
from saguaro.cli.batch.outcome import Outcome
from saguaro.errors import OptionError, PromptError

if TYPE_CHECKING:
    from saguaro.engine.input_processor import Request
    from saguaro.launch.assembly import Assembly


def run_jobs(parts: "Assembly", jobs: list[Job], deliver: Callable[[Outcome], None]) -> None:
    """Delivers each outcome as soon as it is known, the refusals first. Ctrl-C loses none that is finished."""
    undelivered: dict[Request, Job] = {}
    for job in jobs:
        try:
            undelivered[job.request(parts.input_processor)] = job
        except (PromptError, OptionError) as error:
            deliver(Outcome.failure(job, "invalid_request", str(error)))

    tokenizer = parts.input_processor.tokenizer
    try:
        with closing(parts.driver.finished(list(undelivered))) as finished:
            for request in finished:
                deliver(Outcome.of(undelivered[request], request, tokenizer))
                del undelivered[request]
    except KeyboardInterrupt:
        for request, job in undelivered.items():
            if all(sequence.finish_reason not in (None, "abort") for sequence in request.sequences):
                deliver(Outcome.of(job, request, tokenizer))
        raise


class InOrder:
    """Holds each outcome back until those of all earlier jobs have been passed on."""

    def __init__(self, pass_on: Callable[[Outcome], None]) -> None:
        self._pass_on = pass_on
        self._held: dict[int, Outcome] = {}
        self._due = 0

    def add(self, outcome: Outcome) -> None:
        if outcome.job.index >= self._due:
            self._held[outcome.job.index] = outcome
        while self._due in self._held:
            self._pass_on(self._held.pop(self._due))
            self._due += 1

    def flush(self) -> None:
        """Passes on the rest, though some before them will never come."""
        for index in sorted(self._held):
            self._pass_on(self._held.pop(index))
