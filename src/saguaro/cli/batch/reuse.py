"""Decides which results of earlier runs answer which prompts of this one."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from saguaro.cli.batch import migration, provenance
from saguaro.cli.batch.job import Flags, Job
from saguaro.cli.batch.stored import StoredResult
from saguaro.errors import OptionError


@dataclass(frozen=True)
class Reuse:
    results: dict[int, StoredResult]  # by the job's index, in the file's order
    outgrown: set[int]  # those of them that were cut short, and are to be done again
    left_over: list[StoredResult]  # their prompts are gone


def plan_reuse(lines: list[StoredResult], jobs: Sequence[Job], weights: Callable[[], str]) -> Reuse:
    """Raises OptionError if the results were made in another way, or belong to another batch."""
    stored = [result for result in lines if not result.is_failure]
    if not stored:
        return Reuse({}, set(), [])
    for result in stored:
        _check_settings(result, jobs[0].flags)
    stored = migration.with_made_with(stored, jobs, migration.likely_limits(lines))
    pairs = _Pairs(stored, jobs)
    pairs.add(lambda result: result.job, provenance.job_digest)
    pairs.add(lambda result: result.job, migration.job_digest_in_version_1)
    pairs.add(lambda result: result.made_with and result.made_with["line"], provenance.line_digest)
    left_over = [result for result in stored if result not in pairs.job_of]
    _check_same_batch(left_over, pairs.job_of)

    results = {}
    outgrown = set()
    for result in stored:
        if result.version > 1 and result.weights != weights():
            raise OptionError(
                f"{result.place}: the result of other weights ({result.weights}) than this run's ({weights()}); "
                "go on with the same model files and precision, or name another --output"
            )
        if job := pairs.job_of.get(result):
            _check_length(result, job)
            results[job.index] = result if result.index == job.index else result.with_fields(index=job.index)
            if _is_outgrown(result, job):
                outgrown.add(job.index)
    return Reuse(results, outgrown, left_over)


class _Pairs:
    """Gives each job at most one result. Among equal lines, a result stays with the job at its own index."""

    def __init__(self, stored: list[StoredResult], jobs: Sequence[Job]) -> None:
        self.job_of: dict[StoredResult, Job] = {}
        self._stored = sorted(stored, key=lambda result: result.index)
        self._free = {job.index: job for job in jobs}

    def add(self, key_of_result: Callable[[StoredResult], object], key_of_job: Callable[[Job], str | None]) -> None:
        """Pairs what is still free and has the same key."""
        if len(self.job_of) == len(self._stored):
            return
        keys = {index: key for index, job in self._free.items() if (key := key_of_job(job))}
        for result in self._unpaired():
            if result.index in keys and keys[result.index] == key_of_result(result):
                self.job_of[result] = self._free.pop(result.index)
                del keys[result.index]
        waiting: dict[object, deque[int]] = defaultdict(deque)
        for index, key in keys.items():
            waiting[key].append(index)
        for result in self._unpaired():
            if indices := waiting.get(key_of_result(result)):
                self.job_of[result] = self._free.pop(indices.popleft())

    def _unpaired(self) -> list[StoredResult]:
        return [result for result in self._stored if result not in self.job_of]


def _check_settings(result: StoredResult, flags: Flags) -> None:
    if result.made_with is None:
        context = flags.settings.max_model_len
        if context is not None and result.prompt_tokens + result.answer_tokens > context:
            raise OptionError(f"{result.place}: this result is longer than --max-model-len; name another --output")
        return
    for name, value in provenance.shared_by_all(flags).items():
        earlier = result.made_with.get(name)
        if earlier == value:
            continue
        if name not in provenance.SETTINGS:
            raise _of_another_batch(result)
        flag = f"--{name.replace('_', '-')}"
        how = f"without {flag}" if earlier is None else f"with {flag} {earlier}"
        raise OptionError(
            f"{result.place}: this result was made {how}; go on in the same way, or name another --output"
        )


def _check_same_batch(left_over: list[StoredResult], paired: Iterable[StoredResult]) -> None:
    """A prompt counts as removed only if others have found their results. Version 1 has digests of its own."""
    versions = {result.version for result in paired}
    for result in left_over:
        if result.version not in versions:
            raise _of_another_batch(result)


def _of_another_batch(result: StoredResult) -> OptionError:
    return OptionError(
        f"{result.place}: the result of another prompt, model or sampling; "
        "go on with the same prompts and flags, or name another --output"
    )


def _check_length(result: StoredResult, job: Job) -> None:
    if job.max_tokens is None or result.made_with is None:
        return
    earlier = result.made_with.get("max_tokens")
    if job.max_tokens < max(result.answer_tokens, earlier if isinstance(earlier, int) else 0):
        raise OptionError(
            f"{result.place}: this result had a higher max_tokens than {job.max_tokens}; "
            "a later run may raise the limit, but a lower one needs another --output"
        )


def _is_outgrown(result: StoredResult, job: Job) -> bool:
    if not result.is_cut:
        return False
    if job.has_structured_outputs:  # release 0.1 kept these as successes
        return True
    if result.answer_tokens == job.max_tokens:
        return False
    if result.made_with is not None:
        return result.made_with.get("max_tokens") != job.max_tokens
    # It does not say what context cut it, but this run's is longer.
    return result.prompt_tokens + result.answer_tokens < (job.flags.settings.max_model_len or 0)
