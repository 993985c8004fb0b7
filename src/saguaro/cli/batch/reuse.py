"""Decides which results of earlier runs answer which prompts of this one."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from saguaro.cli.batch import provenance
from saguaro.cli.batch.job import Flags, Job
from saguaro.cli.batch.stored import Stored
from saguaro.errors import OptionError

# A result without `made_with` is tried against this many guesses at its --max-tokens.
_MAX_GUESSES = 3


@dataclass(frozen=True)
class Reuse:
    results: dict[int, Stored]  # by the job's index, in the file's order
    outgrown: set[int]  # those of them that were cut short, and are to be done again
    left_over: list[Stored]  # their prompts are gone


def plan_reuse(lines: list[Stored], jobs: Sequence[Job], weights: Callable[[], str]) -> Reuse:
    """Raises OptionError if the results were made in another way, or belong to another batch."""
    stored = [result for result in lines if not result.is_failure]
    if not stored:
        return Reuse({}, set(), [])
    for result in stored:
        _check_settings(result, jobs[0].flags)
    stored = _with_guessed_provenance(stored, jobs, _likely_limits(lines))
    pairs = _Pairs(stored, jobs)
    pairs.add(lambda result: result.job, provenance.job_digest)
    pairs.add(lambda result: result.job, provenance.job_digest_in_version_1)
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

    def __init__(self, stored: list[Stored], jobs: Sequence[Job]) -> None:
        self.job_of: dict[Stored, Job] = {}
        self._stored = sorted(stored, key=lambda result: result.index)
        self._free = {job.index: job for job in jobs}

    def add(self, key_of_result: Callable[[Stored], object], key_of_job: Callable[[Job], str | None]) -> None:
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

    def _unpaired(self) -> list[Stored]:
        return [result for result in self._stored if result not in self.job_of]


def _check_settings(result: Stored, flags: Flags) -> None:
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


def _check_same_batch(left_over: list[Stored], paired: Iterable[Stored]) -> None:
    """A prompt counts as removed only if others have found their results. Version 1 has digests of its own."""
    versions = {result.version for result in paired}
    for result in left_over:
        if result.version not in versions:
            raise _of_another_batch(result)


def _of_another_batch(result: Stored) -> OptionError:
    return OptionError(
        f"{result.place}: the result of another prompt, model or sampling; "
        "go on with the same prompts and flags, or name another --output"
    )


def _check_length(result: Stored, job: Job) -> None:
    if job.max_tokens is None or result.made_with is None:
        return
    earlier = result.made_with.get("max_tokens")
    if job.max_tokens < max(result.answer_tokens, earlier if isinstance(earlier, int) else 0):
        raise OptionError(
            f"{result.place}: this result had a higher max_tokens than {job.max_tokens}; "
            "a later run may raise the limit, but a lower one needs another --output"
        )


def _is_outgrown(result: Stored, job: Job) -> bool:
    if not result.is_cut:
        return False
    if job.has_structured_outputs:  # release 0.1 kept these as successes
        return True
    if result.answer_tokens == job.max_tokens:
        return False
    if result.made_with is not None:
        return result.made_with.get("max_tokens") != job.max_tokens
    # It does not say what context cut it, but this run's has more room.
    return result.prompt_tokens + result.answer_tokens < (job.flags.settings.max_model_len or 0)


def _likely_limits(lines: list[Stored]) -> list[int]:
    """A cut answer is as long as its limit was, and a later line names its own."""
    lengths = [result.answer_tokens for result in lines if result.is_cut]
    named = [result.made_with.get("max_tokens") for result in lines if result.made_with]
    counts = Counter(limit for limit in lengths + named if isinstance(limit, int))
    return [limit for limit, _ in counts.most_common(_MAX_GUESSES)]


def _with_guessed_provenance(stored: list[Stored], jobs: Sequence[Job], limits: list[int]) -> list[Stored]:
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
