"""The results of a file of prompts, as JSON Lines. Each is kept once it is done, so a later run can go on."""

import fcntl
import json
import logging
import os
from collections.abc import Callable, Sequence
from io import FileIO
from pathlib import Path
from typing import Self

from saguaro.cli.batch.job import Job
from saguaro.cli.batch.outcome import Outcome
from saguaro.errors import OptionError
from saguaro.json_types import Json, JsonObject
from saguaro.text.prompt_file import decode_text
from saguaro.writing import append_whole, replace_whole

logger = logging.getLogger(__name__)

# Version 2 added the weights, a line's own fields, and lines for failures. A file may have lines of both.
VERSION = 2
_OPENING = b'{"version": '


class ResultFile:
    def __init__(self, path: Path, jobs: Sequence[Job], weights: Callable[[], str]) -> None:
        """`weights` names those of this run. It may have to fetch them, so it is called only when needed."""
        self.path = Path(os.path.realpath(path))
        self._jobs = jobs
        self._weights = weights
        self._lines: dict[int, bytes] = {}  # by the job's index, in the file's order
        self._failed: set[int] = set()  # those of them that tell of a failure in this run
        self.added = 0
        if os.path.exists(path) and not os.path.isfile(path):
            raise OptionError(f"{path} is no ordinary file; --json writes to standard output")
        self._file = self._locked()
        try:
            self._take_over()
        except BaseException:
            self._file.close()
            raise

    @property
    def missing(self) -> list[Job]:
        return [job for job in self._jobs if job.index not in self._lines or job.index in self._failed]

    def add(self, outcome: Outcome) -> None:
        job = outcome.job
        if job.index in self._lines:
            return
        head = {"version": VERSION, "index": job.index, "job": job.digest, "weights": self._weights()}
        # A carried field may hold half a surrogate pair, which JSON can spell and UTF-8 cannot.
        line = json.dumps(head | outcome.fields, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
        try:
            append_whole(self._file, line)
        except OSError as error:
            raise OptionError(f"cannot write {self.path}: {error.strerror}; run again to go on") from None
        self._lines[job.index] = line
        if outcome.error:
            self._failed.add(job.index)
        else:
            self.added += 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Results are written as they finish. Once every prompt has one, the file is put in the prompts' order."""
        try:
            if len(self._lines) == len(self._jobs) and list(self._lines) != sorted(self._lines):
                self._lines = dict(sorted(self._lines.items()))
                self._rewrite()
        except OSError as error:
            logger.warning("Cannot put %s in order: %s. Run again to do that.", self.path, error.strerror)
        finally:
            self._file.close()

    def _locked(self) -> FileIO:
        try:
            file = FileIO(self.path, "a+")
        except OSError as error:
            raise OptionError(f"cannot write {self.path}: {error.strerror}") from None
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise OptionError(f"another run is writing {self.path}") from None
        except OSError:  # this file system has no locks
            pass
        return file

    def _take_over(self) -> None:
        """Keeps the results that an earlier run finished. The file is changed only once all of it is understood."""
        self._file.seek(0)
        data = self._file.readall()
        unchecked = 0
        for number, line in enumerate(decode_text(_without_torn_line(data), str(self.path)).split("\n"), 1):
            if not line.strip():
                continue
            place = f"{self.path}, line {number}"
            result = _parsed(line, place)
            if _is_failure(result):
                continue
            self._check(result, place)
            self._lines[result["index"]] = f"{line.strip()}\n".encode()
            if result["version"] == 1:
                unchecked += 1
        if unchecked:
            logger.warning(
                "%s has %d results of version 1, which cannot tell what weights made them, "
                "and took no settings from a prompt's line. They are kept as they are.",
                self.path,
                unchecked,
            )
        if data != self._content():  # failures, a line that a crash cut short, or an editor's encoding
            try:
                self._rewrite()
            except OSError as error:
                raise OptionError(f"cannot rewrite {self.path}: {error.strerror}") from None

    def _check(self, result: JsonObject, place: str) -> None:
        is_old = result["version"] == 1
        job = self._jobs[result["index"]] if 0 <= result["index"] < len(self._jobs) else None
        if job is None or result["job"] != (job.digest_in_version_1 if is_old else job.digest):
            raise OptionError(
                f"{place}: the result of another prompt, model or sampling; "
                "if only that prompt has changed, delete the line, and otherwise name another --output"
            )
        if not is_old and result.get("weights") != self._weights():
            raise OptionError(
                f"{place}: the result of other weights ({result.get('weights')}) than this run's ({self._weights()}); "
                "go on with the same model files and precision, or name another --output"
            )

    def _content(self) -> bytes:
        return b"".join(self._lines.values())

    def _rewrite(self) -> None:
        replace_whole(self.path, self._content())
        self._file.close()
        self._file = self._locked()


def _parsed(line: str, place: str) -> JsonObject:
    result = _json_or_none(line)
    match result:
        case {"version": 1 | 2, "index": int(), "job": str()}:
            return dict(result)
        case {"version": version, "job": str()} if version not in (1, VERSION):
            raise OptionError(f"{place}: a result of version {version!r}; this release reads 1 and {VERSION}")
    raise OptionError(f"{place}: this is no result of saguaro generate; name another --output")


def _is_failure(result: JsonObject) -> bool:
    match result:
        case {"version": 1, "outputs": list(outputs)}:
            return any(isinstance(output, dict) and output.get("finish_reason") == "error" for output in outputs)
        case _:
            return bool(result.get("error"))


def _without_torn_line(data: bytes) -> bytes:
    whole, _, last = data.replace(b"\r", b"\n").rpartition(b"\n")
    is_torn = last and _OPENING.startswith(last[: len(_OPENING)]) and _json_or_none(last) is None
    return data[: len(whole)] if is_torn else data


def _json_or_none(line: str | bytes) -> Json:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None
