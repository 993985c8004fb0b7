"""The results of a file of prompts, as JSON Lines. Each is kept once it is done, so a later run can go on."""

import logging
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from saguaro.cli.batch import provenance
from saguaro.cli.batch.job import Job
from saguaro.cli.batch.reuse import plan_reuse
from saguaro.cli.batch.running import JobResult
from saguaro.cli.batch.stored import VERSION, StoredResult, read_results
from saguaro.errors import OptionError, PromptError
from saguaro.writing import append_whole, open_alone, replace_whole

logger = logging.getLogger(__name__)


class ResultFile(AbstractContextManager["ResultFile"]):
    def __init__(self, path: Path, jobs: Sequence[Job], weights: Callable[[], str]) -> None:
        """`weights` names those of this run. It may have to fetch them, so it is called only when needed."""
        self.path = Path(os.path.realpath(path))
        self._jobs = jobs
        self._weights = weights
        self._results: dict[int, StoredResult] = {}  # by the job's index, in the file's order
        self._outgrown: set[int] = set()  # those of them that stay only until their job is done again
        self._has_replaced_lines = False
        self.added = 0
        if os.path.exists(path) and not os.path.isfile(path):
            raise OptionError(f"{path} is no ordinary file; --json writes to standard output")
        self._file = open_alone(self.path)
        try:
            self._take_over()
        except BaseException:
            self._file.close()
            raise

    @property
    def missing(self) -> list[Job]:
        done = {index for index, result in self._results.items() if not result.is_failure} - self._outgrown
        return [job for job in self._jobs if job.index not in done]

    @property
    def cut(self) -> int:
        """How many results a limit on tokens has cut short."""
        return sum(result.is_cut for index, result in self._results.items() if index not in self._outgrown)

    def add(self, job_result: JobResult) -> None:
        job = job_result.job
        if job.index in self._results and job.index not in self._outgrown:
            return
        head = {
            "version": VERSION,
            "index": job.index,
            "job": provenance.job_digest(job),
            "weights": self._weights(),
            "made_with": provenance.made_with(job),
        }
        result = StoredResult.of(head | job_result.fields, str(self.path))
        try:
            append_whole(self._file, result.line)
        except OSError as error:
            raise OptionError(f"cannot write {self.path}: {error.strerror}; run again to go on") from None
        if job.index in self._outgrown:
            self._outgrown.remove(job.index)
            self._has_replaced_lines = True
        self._results[job.index] = result
        if not result.is_failure:
            self.added += 1

    def __exit__(self, *exception: object) -> None:
        """Results are written as they finish. Once every prompt has one, the file is put in the prompts' order."""
        is_complete = len(self._results) == len(self._jobs)
        try:
            if self._has_replaced_lines or (is_complete and list(self._results) != sorted(self._results)):
                self._results = dict(sorted(self._results.items()))
                self._rewrite()
        except OSError as error:
            logger.warning("Cannot put %s in order: %s. Run again to do that.", self.path, error.strerror)
        finally:
            self._file.close()

    def _take_over(self) -> None:
        """Keeps the results that an earlier run finished. The file is changed only once all of it is understood."""
        reuse = plan_reuse(read_results(self._file, str(self.path)), self._jobs, self._weights)
        self._results = reuse.results
        self._outgrown = reuse.outgrown
        if unchecked := sum(result.version == 1 for result in self._results.values()):
            logger.warning(
                "%s has %d results of version 1, which cannot tell what weights made them, "
                "and took no settings from a prompt's line. They are kept as they are.",
                self.path,
                unchecked,
            )
        try:
            if reuse.left_over:
                self._set_aside(reuse.left_over)
            self._file.seek(0)
            if self._file.readall() != self._content():  # failures, new indices, a torn line or an editor's encoding
                self._rewrite()
        except OSError as error:
            raise OptionError(f"cannot rewrite {self.path}: {error.strerror}") from None

    def _set_aside(self, results: list[StoredResult]) -> None:
        """A prompt may have been removed by mistake, so its result is never thrown away."""
        path = Path(os.path.realpath(f"{self.path}.removed"))
        is_new = not path.exists()
        with open_alone(path) as file:
            try:
                earlier = read_results(file, str(path))
            except (OptionError, PromptError):
                raise OptionError(f"the results of removed prompts would go to {path}, which is another file") from None
            if is_new:
                shutil.copymode(self.path, path)
            replace_whole(path, b"".join(result.line for result in earlier + results))
        logger.warning("Moved %d results whose prompts are gone to %s.", len(results), path)

    def _content(self) -> bytes:
        return b"".join(result.line for result in self._results.values())

    def _rewrite(self) -> None:
        replace_whole(self.path, self._content())
        self._file.close()
        self._file = open_alone(self.path)
