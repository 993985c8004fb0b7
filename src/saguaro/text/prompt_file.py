"""Reads files of prompts as people save them: JSON Lines, a JSON array, a table, or a prompt on each line."""

import codecs
import logging
import re
from collections.abc import Collection
from pathlib import Path

from saguaro.errors import PromptError
from saguaro.text.json_rows import json_rows
from saguaro.text.rows import Prompt as Prompt
from saguaro.text.rows import Row
from saguaro.text.table_rows import opens_with_header, table_rows

logger = logging.getLogger(__name__)

_MARKS = (
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# With single quotes it is Python's spelling, which gets an error rather than being sent to the model as text.
_OPENS_AN_OBJECT = re.compile(r"""\s*(\[\s*)?\{\s*("|'\w+': .*\}[\],]?\s*$)""", re.MULTILINE)


def decode_text(data: bytes, source: str, encoding: str = "utf-8") -> str:
    """Text with plain line feeds. A byte-order mark wins over `encoding`."""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), encoding)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise PromptError(f"{source}, line {line}: this is not {encoding.upper()}; save it as UTF-8") from None
    except (LookupError, UnicodeError):
        raise PromptError(f"{encoding!r} is no text encoding; Excel's plain CSV is often cp1252") from None
    if "\0" in text:
        raise PromptError(f"{source} is binary, or UTF-16 without a byte-order mark; save it as UTF-8")
    # Files that were joined have a mark at the start of each part.
    return re.sub(r"(?m)^\ufeff", "", re.sub(r"\r\n?", "\n", text))


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise PromptError(f"cannot read {path}: {error.strerror}") from None


def read_text(path: Path) -> str:
    return decode_text(read_bytes(path), str(path))


def parse_rows(text: str, source: str, prompt_field: str = "prompt", data_fields: Collection[str] = ()) -> list[Row]:
    """A row that cannot be read is given with its problem. A file whose rows cannot be told apart is refused."""
    name = source.lower()
    if name.endswith((".jsonl", ".ndjson", ".json")):
        rows = json_rows(text, source, prompt_field)
    elif name.endswith((".csv", ".tsv")) or opens_with_header(text, prompt_field):
        rows = table_rows(text, source, prompt_field, data_fields)
    elif _OPENS_AN_OBJECT.match(text):
        rows = json_rows(text, source, prompt_field)
    else:
        lines = enumerate(text.split("\n"), 1)
        rows = [Row(f"{source}, line {number}", {"prompt": line.strip()}) for number, line in lines if line.strip()]
    if not rows:
        raise PromptError(f"{source} holds no prompts")
    return rows


def read_prompts(path: Path) -> list[Prompt]:
    """The prompts alone, for a benchmark, which needs them all and has its own settings."""
    rows = parse_rows(read_text(path), str(path))
    prompts = []
    for row in rows:
        try:
            prompts.append(row.prompt())
        except PromptError as error:
            raise PromptError(f"{row.place}: {error}") from None
    if unread := {name for row in rows for name in row.fields} - {"prompt", "messages"}:
        logger.warning("%s: only prompt and messages are read, not %s.", path, ", ".join(sorted(unread)[:8]))
    return prompts
