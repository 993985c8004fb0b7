"""Runs jobs together, and says in a line of JSON what became of each. One that fails does not stop the others."""

import dataclasses
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from saguaro.cli.batch.job import Job
from saguaro.cli.batch.openai_lines import result_line
from saguaro.errors import OptionError, PromptError
from saguaro.json_types import JsonObject
from saguaro.results import RequestOutput

if TYPE_CHECKING:
    from saguaro.cli.batch.preparation import Prepared
    from saguaro.engine.input_processor import Request
    from saguaro.engine.sequence import Sequence
    from saguaro.launch.assembly import Assembly

# A line's field with one of these names is carried as input_NAME.
_FILE_FIELDS = {"version", "index", "job", "weights", "made_with", "error"}
_RESULT_FIELDS = {field.name for field in dataclasses.fields(RequestOutput)}


@dataclass(frozen=True)
class JobResult:
    job: Job
    fields: JsonObject  # of its line
    texts: list[str]  # one for each sample
    error: str | None = None
    is_cut: bool = False  # a limit on tokens ended one of its samples

    @classmethod
    def of(cls, prepared: "Prepared") -> Self:
        """Of a job whose requests have finished."""
        job = prepared.job
        for sequence in prepared.sequences:
            if sequence.finish_reason == "error":
                return cls.failure(job, "model_error", str(sequence.stop_reason))
        cut = [sequence for sequence in prepared.sequences if sequence.finish_reason == "length"]
        if cut and cut[0].guide is not None:
            return cls.failure(job, "length", _why_cut(cut[0]))
        texts = [sequence.transcript.text for sequence in prepared.sequences]
        return cls(job, _with_carried(job, prepared.result()), texts, is_cut=bool(cut))

    @classmethod
    def failure(cls, job: Job, code: str, reason: str) -> Self:
        message = f"{job.row.place}: {reason}" if job.row.place else reason
        error = {"code": code, "message": message}
        fields = result_line(job.row, error=error) if job.is_openai else {"error": error, "outputs": []}
        return cls(job, _with_carried(job, fields), [], message)


def _why_cut(sequence: "Sequence") -> str:
    written = len(sequence.tokens) - len(sequence.prompt)
    limit = "max_tokens" if written == sequence.params.max_tokens else "the context"
    return f"{limit} cut the answer at {written} tokens, before its schema or grammar was complete"


def _with_carried(job: Job, fields: JsonObject) -> JsonObject:
    given = job.carried
    taken = _FILE_FIELDS | _RESULT_FIELDS | fields.keys()
    carried = {}
    for name, value in given.items():
        free_name = name
        while free_name in taken or (free_name != name and free_name in given):
            free_name = f"input_{free_name}"
        carried[free_name] = value
    return carried | fields


def run_jobs(parts: "Assembly", jobs: list[Job], deliver: Callable[[JobResult], None]) -> None:
    """Delivers each result as soon as it is known, the refusals first. Ctrl-C loses none that is finished."""
    from saguaro.cli.batch.preparation import prepare, warn_of_unread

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
