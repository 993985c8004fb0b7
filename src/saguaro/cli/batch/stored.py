"""Reads the results that earlier runs left in a file, past whatever a crash did to it."""

import codecs
import json
import re
from dataclasses import dataclass
from io import FileIO
from typing import Self

from saguaro.cli import strict_json
from saguaro.errors import OptionError
from saguaro.json_types import Json, JsonObject
from saguaro.text.files import decode_text

# Version 2 added the weights, a line's own fields, and lines for failures. A file may have lines of both.
# Its `made_with` is optional, since release 0.1 wrote none.
VERSION = 2
_OPENINGS = tuple(b'{"version": %d, "index": ' % version for version in (1, VERSION))
# NULs, white space and the bytes of byte-order marks may come before the first result, or a run of NULs hide it.
_START = re.compile(rb"\0{16}|[\0\s\xef\xbb\xbf\xfe\xff]*+(\{|\Z)")
_START_BYTES = 4096
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


@dataclass(frozen=True, eq=False)
class StoredResult:
    """One result: its line, and what a later run needs to know of it."""

    place: str
    line: bytes
    version: int
    index: int
    job: str
    weights: Json
    made_with: JsonObject | None
    is_failure: bool
    is_cut: bool  # a limit on tokens ended one of its samples
    prompt_tokens: int
    answer_tokens: int  # of its longest sample

    @classmethod
    def of(cls, result: JsonObject, place: str, line: bytes | None = None) -> Self:
        line = line or f"{strict_json.dumps(result)}\n".encode()
        made_with = result.get("made_with")
        # Release 0.1 would have carried a line's own field of that name.
        is_own = isinstance(made_with, dict) and isinstance(made_with.get("line"), str) and "flags" in made_with
        reasons, prompt_tokens, answer_tokens = _endings(result)
        return cls(
            place,
            line,
            result["version"],
            result["index"],
            result["job"],
            result.get("weights"),
            made_with if is_own else None,
            bool(result.get("error")) or "error" in reasons,
            "length" in reasons,
            prompt_tokens,
            answer_tokens,
        )

    def with_fields(self, **changes: Json) -> Self:
        return self.of(json.loads(self.line) | changes, self.place)


def read_results(file: FileIO, name: str) -> list[StoredResult]:
    """Raises an error unless the file holds nothing else."""
    file.seek(0)
    data = file.read(_START_BYTES)
    if not _START.match(data):  # it may be a model, far too large to read
        raise _not_results(f"{name}, line 1")
    data += file.readall()
    text = decode_text(data if data.startswith(_WIDE_MARKS) else _without_torn_lines(data), name)
    lines = enumerate(text.split("\n"), 1)
    return [_parsed(line.strip(), f"{name}, line {number}") for number, line in lines if line.strip()]


def _without_torn_lines(data: bytes) -> bytes:
    """A crash may cut the last line short. A power cut may leave NULs in place of any part that was not yet on disk."""
    lines = []
    has_results = False
    for line in data.splitlines(keepends=True):
        start, nul, rest = line.partition(b"\0")
        if nul and _opens_a_result(start) and (has_results or len(start) >= len(_OPENINGS[0]) or _is_tail(rest)):
            pieces = (start, rest.rpartition(b"\0")[2])
            lines += [piece.rstrip() + b"\n" for piece in pieces if _is_whole(piece)] or [b"\n"]
        elif line.endswith((b"\n", b"\r")) or not _opens_a_result(line) or _is_whole(line):
            lines.append(line)
            has_results = has_results or _opens_a_result(line)
    return b"".join(lines)


def _opens_a_result(start: bytes) -> bool:
    return any(opening.startswith(start[: len(opening)]) for opening in _OPENINGS)


def _is_tail(rest: bytes) -> bool:
    """Whether what follows NULs at the start of a file could be the end of a result."""
    rest = rest.strip(b"\0")
    return not rest or rest.endswith(b"}\n")


def _is_whole(line: bytes) -> bool:
    return line.startswith(_OPENINGS) and _json_or_none(line) is not None


def _parsed(line: str, place: str) -> StoredResult:
    result = _json_or_none(line)
    match result:
        case {"version": 1 | 2, "index": int(), "job": str()}:
            return StoredResult.of(result, place, f"{line}\n".encode())
        case {"version": version, "job": str()} if version not in (1, VERSION):
            raise OptionError(f"{place}: a result of version {version!r:.20}; this release reads 1 and {VERSION}")
    raise _not_results(place)


def _not_results(place: str) -> OptionError:
    return OptionError(f"{place}: this is no result of saguaro generate; name another --output")


def _endings(result: JsonObject) -> tuple[list[Json], int, int]:
    """Each sample's finish reason, the tokens of the prompt, and those of the longest sample."""
    try:
        if "outputs" in result:
            outputs = result["outputs"]
            reasons = [output["finish_reason"] for output in outputs]
            longest = max(len(output.get("token_ids", ())) for output in outputs)
            return reasons, len(result.get("prompt_token_ids", ())), longest
        body = result["response"]["body"]
        reasons = [choice["finish_reason"] for choice in body["choices"]]
        # OpenAI's format has only the sum over the samples.
        return reasons, int(body["usage"]["prompt_tokens"]), body["usage"]["completion_tokens"] // len(reasons)
    except (AttributeError, ArithmeticError, LookupError, TypeError, ValueError):  # a failure, or a user trimmed it
        return [], 0, 0


def _json_or_none(line: str | bytes) -> Json:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None
