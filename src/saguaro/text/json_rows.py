"""Reads rows from JSON values that follow one another. They may be indented, or stand in an array."""

import json
import re
from collections.abc import Iterator

from saguaro.errors import PromptError
from saguaro.json_types import Json, JsonObject
from saguaro.text.rows import Row

_DECODER = json.JSONDecoder(strict=False)
_VALUE_START = re.compile(r"[^\s,]")
# The rest of a line of JSON Lines. After it comes a line that opens another object, or the end of the file.
_REST_OF_A_JSON_LINE = re.compile(r"[^\n]*+(?=\s*+(\{|\Z))")


def json_rows(text: str, source: str, prompt_field: str) -> list[Row]:
    rows = []
    line = 1
    counted = 0
    for start, value in _values(text, 0, len(text)):
        line += text.count("\n", counted, start)
        counted = start
        place = f"{source}, line {line}"
        if not isinstance(value, _Broken):
            rows.append(Row(place, _fields(value, prompt_field)))
        elif value.is_one_line:
            rows.append(Row(place, {}, f"not valid JSON: {value.reason}"))
        else:
            raise PromptError(f"{place}: not valid JSON: {value.reason}")
    return rows


class _Broken:
    """Stands for a value that cannot be read. Only if it is one line is it clear where the next begins."""

    def __init__(self, error: Exception, is_one_line: bool) -> None:
        self.reason = str(error)
        self.is_one_line = is_one_line


def _values(text: str, position: int, end: int, in_array: bool = False) -> Iterator[tuple[int, Json]]:
    """Each value, and where it starts. An outermost array gives its items."""
    while found := _VALUE_START.search(text, position, end):
        start = found.start()
        try:
            value, position = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            rest = None if text[start] == "[" else _REST_OF_A_JSON_LINE.match(text, start)
            yield start, _Broken(error, is_one_line=rest is not None)
            position = rest.end() if rest else end
            continue
        if isinstance(value, list) and not in_array:
            yield from _values(text, start + 1, position - 1, in_array=True)
        else:
            yield start, value


def _fields(value: Json, prompt_field: str) -> JsonObject:
    if not isinstance(value, dict):
        return {"prompt": value}
    if prompt_field == "prompt":
        return value
    others = {"prompt", "messages"} - {prompt_field}
    fields = {f"input_{name}" if name in others else name: own for name, own in value.items()}
    prompt = fields.pop(prompt_field, None)
    return fields | {"messages" if isinstance(prompt, list) else "prompt": prompt}
