"""Reads rows from JSON values that follow one another. They may be indented, or stand in an array."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from saguaro.errors import PromptError
from saguaro.json_types import Json, JsonObject
from saguaro.prompt_files.rows import Row

# Far more than any schema or record has, and few enough for every step that recurses over a value.
MAX_LEVELS = 200
TOO_DEEP = f"it is nested more than {MAX_LEVELS} deep"

_DECODER = json.JSONDecoder(strict=False)
_VALUE_START = re.compile(r"[^\s,]")
# The rest of a line of JSON Lines. After it comes a line that opens another object, or the end of the file.
_REST_OF_A_JSON_LINE = re.compile(r"[^\n]*+(?=\s*+(\{|\Z))")
_FIRST_WINDOW = 4096
# A value or an error this close to a window's end may be the window's doing, as with half of a number or of "false".
_MARGIN = 16


def is_too_deep(value: Json) -> bool:
    level = [value]
    for _ in range(MAX_LEVELS):
        groups = (one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list))
        level = [item for group in groups for item in group if isinstance(item, dict | list)]
        if not level:
            return False
    return True


def json_rows(text: str, source: str, prompt_field: str) -> list[Row]:
    rows = []
    line = 1
    counted = 0
    for start, value in _values(text, 0, len(text)):
        line += text.count("\n", counted, start)
        counted = start
        place = f"{source}, line {line}"
        if isinstance(value, _Broken):
            problem = f"not valid JSON: {value.reason}"
            if value.lines_on:
                problem += f", on line {line + value.lines_on}"
            if not value.is_one_line:
                raise PromptError(f"{place}: {problem}")
            rows.append(Row(place, {}, problem))
        elif is_too_deep(value):
            rows.append(Row(place, {}, TOO_DEEP))
        else:
            rows.append(Row(place, _fields(value, prompt_field)))
    return rows


@dataclass(frozen=True)
class _Broken:
    """Stands for a value that cannot be read. Only if it is one line is it clear where the next begins."""

    reason: str
    is_one_line: bool
    lines_on: int = 0  # from its start to the fault


def _values(text: str, position: int, end: int, in_array: bool = False) -> Iterator[tuple[int, Json]]:
    """Each value, and where it starts. An outermost array gives its items."""
    while found := _VALUE_START.search(text, position, end):
        start = found.start()
        try:
            value, position = _decoded(text, start)
        except (ValueError, RecursionError) as error:
            rest = None if text[start] == "[" else _REST_OF_A_JSON_LINE.match(text, start)
            yield start, _broken(error, rest[0] if rest else None)
            position = rest.end() if rest else end
            continue
        if isinstance(value, list) and not in_array:
            yield from _values(text, start + 1, position - 1, in_array=True)
        else:
            yield start, value


def _decoded(text: str, start: int) -> tuple[Json, int]:
    """The value at `start`, and its end.

    The decoder sees only a window, which grows until it is enough. Its errors count all the lines before them, so
    on the whole text a file of bad lines would take quadratic time.
    """
    size = _FIRST_WINDOW
    while True:
        is_rest = start + size >= len(text)
        try:
            value, length = _DECODER.raw_decode(text[start : start + size])
            if is_rest or length < size - _MARGIN:
                return value, start + length
        except json.JSONDecodeError as error:
            if is_rest or (error.pos < size - _MARGIN and not error.msg.startswith("Unterminated string")):
                raise
        size *= 8


def _broken(error: ValueError | RecursionError, line: str | None) -> _Broken:
    """`line` is the value's own, if it has just one."""
    if isinstance(error, RecursionError):
        # If the depth is not this line's own, then line after line leaves a bracket open.
        return _Broken(TOO_DEEP, line is not None and line.count("[") + line.count("{") > MAX_LEVELS)
    if not isinstance(error, json.JSONDecodeError):
        return _Broken(str(error), line is not None)
    if error.doc.startswith(("'", "True", "False", "None"), error.pos):
        reason = "it is written as Python prints it; use json.dumps in place of str or print"
    else:
        reason = error.msg.removesuffix(" at").removesuffix(" starting")
    if line is None:
        return _Broken(reason, False, error.lineno - 1)
    return _Broken(f"{reason} (column {min(error.pos, len(line)) + 1})", True)


def _fields(value: Json, prompt_field: str) -> JsonObject:
    if not isinstance(value, dict):
        return {"prompt": value}
    if prompt_field == "prompt":
        return value
    others = {"prompt", "messages"} - {prompt_field}
    fields = {f"input_{name}" if name in others else name: own for name, own in value.items()}
    prompt = fields.pop(prompt_field, None)
    return fields | {"messages" if isinstance(prompt, list) else "prompt": prompt}
