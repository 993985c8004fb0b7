"""Reads rows from CSV or TSV with a header, as spreadsheets save it. The header shows which separator is used."""

import contextlib
import csv
import dataclasses
import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator

from saguaro.errors import PromptError
from saguaro.json_types import Json, JsonObject
from saguaro.prompt_files.json_rows import is_too_deep
from saguaro.prompt_files.rows import Row
from saguaro.request import SamplingParams

_SEPARATORS = ",;\t|"
# A table of one column has no separator, and its commas may stand unquoted. This one is in no text.
_NO_SEPARATOR = "\x1f"
# A title, notes or Excel's "sep=;" may stand above the header.
_MAX_LINES_ABOVE = 20
# At the end of a line, after a quote that is not doubled. The strict reader would refuse them.
_SPACES_AFTER_A_CELL = re.compile(r'(?<!")((?:"")*+") ++$', re.MULTILINE)

# Columns whose cells hold numbers, truth values or JSON. Any other cell stays text, so an id keeps its zeros.
_TYPED = {
    *(field.name for field in dataclasses.fields(SamplingParams) if field.name != "cache_salt"),
    *("messages", "tools", "response_format", "chat_template_kwargs", "parallel_tool_calls"),
    *("max_completion_tokens", "max_new_tokens", "top_logprobs"),
}
_FRACTIONS = {field.name for field in dataclasses.fields(SamplingParams) if field.type is float}
_KNOWN = _TYPED | {"id", "system", "cache_salt", "tool_choice", "reasoning_effort"}


def is_everyday_word(name: str) -> bool:
    """A column named temperature or system may well be data. One named max_tokens or top_p is not."""
    return "_" not in name


def opens_with_header(text: str, prompt_field: str) -> bool:
    """Tells a table that is not named as one, such as Excel's "Unicode Text", from a prompt on each line."""
    first = text.lstrip().partition("\n")[0]
    separator = _separator_of(first, prompt_field)
    if separator in (None, _NO_SEPARATOR):
        return False
    # A sentence may list the word "prompt" too, but has spaces after its commas.
    return separator == "\t" or (" " not in first and not first.startswith(("{", "[")))


def table_rows(text: str, source: str, prompt_field: str, data_fields: Collection[str] = ()) -> list[Row]:
    """The cells of `data_fields` stay text."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    above, separator = _find_header(text, source, prompt_field)
    records = _records(text, source, above, separator)
    place, header = next(records)
    names = [_column_name(cell, prompt_field) for cell in header]
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise PromptError(f"{place}: the header has {count} columns named {name}")
    typed = _TYPED.difference(data_fields)
    # Files that were joined repeat their header.
    return [_row(place, names, cells, typed) for place, cells in records if cells != header]


def _find_header(text: str, source: str, prompt_field: str) -> tuple[int, str]:
    """The number of lines above the header, and the separator."""
    for above, line in enumerate(itertools.islice(io.StringIO(text), _MAX_LINES_ABOVE + 1)):
        if separator := _separator_of(line, prompt_field):
            return above, separator
    first = text.lstrip().partition("\n")[0]
    raise PromptError(
        f"{source} needs a header with a column named {prompt_field}, but starts with {first[:80]!r}; "
        "generate's --prompt-field names another column"
    )


def _separator_of(line: str, prompt_field: str) -> str | None:
    """None unless the line is a header."""
    for separator in _NO_SEPARATOR + _SEPARATORS:
        with contextlib.suppress(csv.Error):
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if any(_column_name(cell, prompt_field) in ("prompt", "messages") for cell in cells):
                is_one_column = not any(mark in line for mark in _SEPARATORS)
                if is_one_column or len(cells) > 1:
                    return separator
    return None


def _records(text: str, source: str, above: int, separator: str) -> Iterator[tuple[str, list[str]]]:
    """The place and the cells of each record that is not blank. A quoted cell may span lines."""
    lines = itertools.islice(io.StringIO(_SPACES_AFTER_A_CELL.sub(r"\1", text)), above, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        place = f"{source}, line {above + reader.line_num + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            raise PromptError(
                f"{place}: a cell that opens with a quote must end with one, and a quote inside it is doubled"
            ) from None
        if any(cell.strip() for cell in cells):
            yield place, cells


def _column_name(cell: str, prompt_field: str) -> str:
    """People write "Max tokens" for max_tokens. A column that means nothing here keeps its spelling."""
    name = folded(cell)
    if name == folded(prompt_field):
        return "prompt"
    if name in ("prompt", "messages") and prompt_field != "prompt":
        return f"input_{name}"
    return name if name in _KNOWN else cell.strip()


def folded(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _row(place: str, names: list[str], cells: list[str], typed: set[str]) -> Row:
    fields: JsonObject = {"prompt": ""}
    for number, (name, cell) in enumerate(zip(names, cells, strict=False), 1):
        if name in typed:
            fields[name] = _typed(name, cell)
        elif name == "prompt":
            fields[name] = cell.strip()
        elif name or cell.strip():
            fields[name or f"column_{number}"] = cell
    if any(cell.strip() for cell in cells[len(names) :]):
        problem = f"it has {len(cells)} cells and the header {len(names)}; put quotes around a cell with a separator"
        return Row(place, fields, problem, is_from_table=True)
    return Row(place, fields, is_from_table=True)


def _typed(name: str, cell: str) -> Json:
    """None for an empty cell. What cannot be read stays text, which the setting's own check then refuses."""
    word = cell.strip()
    if name == "stop" and not word.startswith('["'):
        return cell or None
    if not word:
        return None
    if word.lower() in ("true", "false"):
        return word.lower() == "true"
    with contextlib.suppress(ValueError, RecursionError):
        if name in _FRACTIONS:
            return float(word.replace(",", "."))  # none reaches a thousand, so a comma is the decimal mark
        if re.fullmatch(r"[+-]?\d+(\.0)?", word):  # pandas writes 64.0 in a column that has gaps
            return int(word.removesuffix(".0"))
        if word.startswith(("[", "{")) and not is_too_deep(value := json.loads(word)):
            return value
    return cell
