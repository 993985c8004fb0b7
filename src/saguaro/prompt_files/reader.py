"""Reads files of prompts as people save them: JSON Lines, a JSON array, a table, or a prompt on each line."""

import logging
import re
from collections.abc import Collection
from pathlib import Path

from saguaro.errors import PromptError
from saguaro.prompt_files.json_rows import json_rows
from saguaro.prompt_files.rows import Prompt, Row
from saguaro.prompt_files.table_rows import opens_with_header, table_rows
from saguaro.text.files import read_text

logger = logging.getLogger(__name__)

# With single quotes it is Python's spelling, which gets an error rather than being sent to the model as text.
_OPENS_AN_OBJECT = re.compile(r"""\s*(\[\s*)?\{\s*("|'\w+': .*\}[\],]?\s*$)""", re.MULTILINE)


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
