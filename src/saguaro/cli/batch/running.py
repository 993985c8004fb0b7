"""Runs jobs together. One that fails does not stop the others."""

from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING

from saguaro.cli.batch.job import Job
from saguaro.cli.batch.job_result import JobResult
from saguaro.errors import OptionError, PromptError

if TYPE_CHECKING:
    from saguaro.engine.input_processor import Request
    from saguaro.launch.assembly import Assembly


def run_jobs(parts: "Assembly", jobs: list[Job], deliver: Callable[[JobResult], None]) -> None:
    """Delivers each result as soon as it is known, the refusals first. Ctrl-C loses none that is finished."""
    from saguaro.cli.batch.preparation import Prepared, prepare, warn_of_unread

    warn_of_unread(jobs)
    undelivered: dict[Request, Prepared] = {}
    for job in jobs:
        try:
            prepared = prepare(job, parts.input_processor)
        except (PromptError, OptionError) as error:
            deliver(JobResult.failure(job, "invalid_request", str(error)))
        else:
            undelivered |= dict.fromkeys(prepared.requests, prepared)

    try:
        with closing(parts.driver.finished(list(undelivered))) as finished:
            for request in finished:
                prepared = undelivered[request]
                if not any(other in undelivered for other in prepared.requests if other is not request):
                    deliver(JobResult.of(prepared))
                del undelivered[request]
    except KeyboardInterrupt:
        for prepared in dict.fromkeys(undelivered.values()):
            if prepared.is_answered:
                deliver(JobResult.of(prepared))
        raise


class InOrder:
    """Holds each result back until those of all earlier jobs have been passed on."""

    def __init__(self, pass_on: Callable[[JobResult], None]) -> None:
        self._pass_on = pass_on
        self._held: dict[int, JobResult] = {}
        self._due = 0

    def add(self, result: JobResult) -> None:
        if result.job.index >= self._due:
            self._held[result.job.index] = result
        while self._due in self._held:
            self._pass_on(self._held.pop(self._due))
            self._due += 1

    def flush(self) -> None:
        """Passes on the rest, though some before them will never come."""
        for index in sorted(self._held):
            self._pass_on(self._held.pop(index))
