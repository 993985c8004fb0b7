"""The results of a file of prompts, as JSON Lines. Each is kept once it is done, so a later run can go on."""

import fcntl
import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO, Self

from saguaro.errors import OptionError
from saguaro.text.prompt_file import decode_text

VERSION = 1
_OPENING = '{"version": '


def job_name(*parts: object) -> str:
    """Stands for a prompt and whatever else decides its result."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


class ResultFile:
    def __init__(self, path: Path, jobs: Sequence[str]) -> None:
        self.path, self._jobs = path.resolve(), jobs
        self._lines: dict[int, str] = {}
        self.added = 0
        if path.exists() and not path.is_file():
            raise OptionError(f"{path} is no ordinary file; --json writes to standard output")
        self._file = self._locked()
        try:
            self._file.seek(0)
            self._read(data := self._file.read())
            if data != self._content():  # a line that a crash cut short, or an editor's encoding
                self._rewrite()
        except BaseException:
            self._file.close()
            raise

    @property
    def missing(self) -> list[int]:
        return [index for index in range(len(self._jobs)) if index not in self._lines]

    def add(self, index: int, result: dict[str, Any]) -> None:
        if index not in self._lines:
            line = json.dumps(
                {"version": VERSION, "index": index, "job": self._jobs[index], **result}, ensure_ascii=False
            )
            try:
                self._file.write(f"{line}\n".encode())
                self._file.flush()
            except OSError as error:
                raise OptionError(f"cannot write {self.path}: {error.strerror}; run again to go on") from None
            self._lines[index] = line
            self.added += 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Results come in the order that they finish. A complete file has that of the prompts."""
        if not self.missing and list(self._lines) != sorted(self._lines):
            self._lines = dict(sorted(self._lines.items()))
            self._rewrite()
        self._file.close()

    def _locked(self) -> BinaryIO:
        try:
            file = open(self.path, "a+b")  # noqa: SIM115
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

    def _read(self, data: bytes) -> None:
        whole, _, last = data.replace(b"\r", b"\n").rpartition(b"\n")
        if last and _OPENING.encode().startswith(last[: len(_OPENING)]) and not _is_json(last):
            data = data[: len(whole)]
        for number, line in enumerate(decode_text(data, str(self.path)).split("\n"), 1):
            if line.strip():
                self._lines[self._index_of(line, f"{self.path}, line {number}")] = line.strip()

    def _index_of(self, line: str, place: str) -> int:
        try:
            result = json.loads(line)
            version, index, job = result["version"], int(result["index"]), result["job"]
        except (ValueError, KeyError, TypeError):
            raise OptionError(f"{place}: this is no result of saguaro generate; name another --output") from None
        if version != VERSION:
            raise OptionError(f"{place}: a result of version {version!r}; this release reads version {VERSION}")
        if not 0 <= index < len(self._jobs) or job != self._jobs[index]:
            raise OptionError(
                f"{place}: the result of another prompt, model or sampling; "
                "if only that prompt has changed, delete the line, and otherwise name another --output"
            )
        return index

    def _content(self) -> bytes:
        return "".join(f"{line}\n" for line in self._lines.values()).encode()

    def _rewrite(self) -> None:
        spare = self.path.with_name(f".{self.path.name}.partial")
        try:
            spare.touch(self.path.stat().st_mode)
            spare.write_bytes(self._content())
            os.replace(spare, self.path)
        except OSError as error:
            raise OptionError(f"cannot rewrite {self.path}: {error.strerror}") from None
        finally:
            spare.unlink(missing_ok=True)
        self._file.close()
        self._file = self._locked()


def _is_json(data: bytes) -> bool:
    try:
        json.loads(data)
    except ValueError:
        return False
    return True
