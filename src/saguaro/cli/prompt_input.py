"""Where `saguaro generate` gets its prompts: its argument, standard input, or a file."""

import contextlib
import errno
import os
import select
import sys
from collections.abc import Collection
from pathlib import Path

from saguaro.cli import output
from saguaro.errors import PromptError
from saguaro.prompt_files.reader import parse_rows
from saguaro.prompt_files.rows import Row
from saguaro.text.files import decode_text, read_bytes

_QUIET_WAIT_S = 2.0
# Far more than any context holds. A pipe may never end.
_MAX_PIPED_BYTES = 64 << 20
# More rows than this that cannot be read, if they are most of the file, are one mistake and get one message.
_MAX_UNREADABLE_ROWS = 1000


def single_row(prompt: str | None, encoding: str) -> Row:
    """Piped text comes first, and the argument after it, as in Ollama."""
    is_piped = sys.stdin is not None and not sys.stdin.isatty()
    if prompt is None and not is_piped:
        raise PromptError("no prompt: give one as an argument, on standard input, or with --prompts")
    argument = "" if prompt is None or prompt == "-" else decode_text(os.fsencode(prompt), "the prompt")
    piped = ""
    if is_piped or prompt == "-":
        if argument and _is_silent():
            output.note("Waiting for standard input to end. To run without it, add </dev/null.")
        data = _standard_input(_MAX_PIPED_BYTES + 1)
        if len(data) > _MAX_PIPED_BYTES:
            raise PromptError(f"standard input has more than {_MAX_PIPED_BYTES >> 20} MiB, too much for one prompt")
        piped = decode_text(data, "standard input", encoding).removesuffix("\n")
    text = "\n\n".join(part for part in (piped, argument) if part.strip())
    if not text:
        raise PromptError("the prompt is empty")
    return Row("", {"prompt": text})


def file_rows(file: Path, encoding: str, prompt_field: str, data_fields: Collection[str]) -> list[Row]:
    if str(file) == "-":
        source = "standard input"
        data = _standard_input()
    else:
        source = str(file)
        data = read_bytes(file)
    rows = parse_rows(decode_text(data, source, encoding), source, prompt_field, data_fields)
    bad = [row for row in rows if row.problem]
    if len(bad) == len(rows) > 1 or len(bad) > max(_MAX_UNREADABLE_ROWS, len(rows) // 2):
        raise PromptError(f"{len(bad)} of the {len(rows)} rows cannot be read; {bad[0].place}: {bad[0].problem}")
    return rows


def _is_silent() -> bool:
    """A parent process may hand down a pipe that it never writes to or closes."""
    with contextlib.suppress(OSError, ValueError):
        return not select.select([sys.stdin], [], [], _QUIET_WAIT_S)[0]
    return False


def _standard_input(max_bytes: int = -1) -> bytes:
    if sys.stdin is None:  # the command was started with it closed
        return b""
    try:
        return sys.stdin.buffer.read(max_bytes)
    except OSError as error:
        if error.errno == errno.EBADF:  # nohup leaves it open for writing only
            return b""
        raise PromptError(f"cannot read standard input: {error.strerror}") from None
