"""What became of a job, and the line of JSON that says so."""

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from saguaro.cli.batch import openai_results
from saguaro.cli.batch.job import Job
from saguaro.json_types import JsonObject
from saguaro.results import RequestOutput

if TYPE_CHECKING:
    from saguaro.engine.input_processor import Request
    from saguaro.engine.sequence import Sequence
    from saguaro.text.tokenizer import Tokenizer

# A line's field with one of these names is carried as input_NAME.
_FILE_FIELDS = {"version", "index", "job", "weights", "made_with", "error"}
_RESULT_FIELDS = {field.name for field in dataclasses.fields(RequestOutput)}


@dataclass(frozen=True)
class Outcome:
    job: Job
    fields: JsonObject  # of its line
    texts: list[str]  # one for each sample
    error: str | None = None
    is_cut: bool = False  # a limit on tokens ended one of its samples

    @classmethod
    def of(cls, job: Job, request: "Request", tokenizer: "Tokenizer") -> Self:
        """Of a request that has finished."""
        for sequence in request.sequences:
            if sequence.finish_reason == "error":
                return cls.failure(job, "model_error", str(sequence.stop_reason))
        cut = [sequence for sequence in request.sequences if sequence.finish_reason == "length"]
        if cut and cut[0].guide is not None:
            return cls.failure(job, "length", _why_cut(cut[0]))
        result = request.result()
        if job.is_openai:
            fields = openai_results.answered(job, request, tokenizer)
        else:
            fields = dataclasses.asdict(result) | {"stats": result.stats.as_dict()}
        return cls(job, _with_carried(job, fields), [output.text for output in result.outputs], is_cut=bool(cut))

    @classmethod
    def failure(cls, job: Job, code: str, reason: str) -> Self:
        message = f"{job.row.place}: {reason}" if job.row.place else reason
        error = {"code": code, "message": message}
        fields = openai_results.failed(job, error) if job.is_openai else {"error": error, "outputs": []}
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
