"""Lets the results of release 0.1 find their jobs: those of version 1, and those of version 2 without `made_with`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from saguaro.cli.batch import provenance
from saguaro.cli.batch.job import Job
from saguaro.cli.batch.stored import StoredResult

# A result without `made_with` is tried against this many guesses at its --max-tokens.
_MAX_GUESSES = 3


def job_digest_in_version_1(job: Job) -> str | None:
    """That version read only the prompt of a line, and had no system message."""
    flags = job.flags
    settings = flags.settings
    fields = job.row.fields
    if flags.system is not None:
        return None
    prompt = fields["messages"] if isinstance(fields.get("messages"), list) else fields.get("prompt")
    model = (settings.model, settings.revision, settings.quantization, settings.chat_template)
    sampling = provenance.without(flags.sampling, provenance.CACHE_FIELDS)
    return provenance.digest(prompt, *model, sampling, flags.raw, flags.variables)


def likely_limits(lines: list[StoredResult]) -> list[int]:
    """A cut answer is as long as its limit was, and a later line names its own."""
    lengths = [result.answer_tokens for result in lines if result.is_cut]
    named = [result.made_with.get("max_tokens") for result in lines if result.made_with]
    counts = Counter(limit for limit in lengths + named if isinstance(limit, int))
    return [limit for limit, _ in counts.most_common(_MAX_GUESSES)]


def with_made_with(stored: list[StoredResult], jobs: Sequence[Job], limits: list[int]) -> list[StoredResult]:
    """Gives `made_with` to the results of release 0.1 that had another limit. Their digests confirm each guess."""
    unexplained = {result.job for result in stored if result.version > 1 and result.made_with is None}
    if unexplained:
        unexplained -= set(map(provenance.job_digest, jobs))
    if not unexplained:
        return stored
    found = {}
    for job in _earlier_forms(jobs, [jobs[0].flags.sampling.get("max_tokens"), None, *limits]):
        if (digest := provenance.job_digest(job)) in unexplained:
            found[digest] = provenance.made_with(job)
    return [result.with_fields(made_with=found[result.job]) if result.job in found else result for result in stored]


def _earlier_forms(jobs: Sequence[Job], limits: list[int | None]) -> Iterator[Job]:
    """Each job under each --max-tokens, with and without the fields that release 0.1 lacked."""
    for limit in dict.fromkeys(limits):
        sampling = provenance.without(jobs[0].flags.sampling, ("max_tokens",))
        flags = replace(jobs[0].flags, sampling=sampling if limit is None else sampling | {"max_tokens": limit})
        for job in jobs:
            yield replace(job, flags=flags)
            fields = provenance.fields_without(job, provenance.CACHE_FIELDS)
            yield Job(job.index, replace(job.row, fields=fields), flags)
