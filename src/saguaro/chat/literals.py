"""Rewrites a value as JSON while it arrives. It may be in JSON, in Python's syntax or in Gemma's, or in a mix of them.

Whatever has been written is the start of valid JSON, even if the value then turns out to be malformed.
"""

import json
import math
import re

from saguaro.chat.cursor import SPACE, Cursor, Malformed, Waiting, Write
from saguaro.json_types import Json

GEMMA_QUOTE = '<|"|>'
_QUOTES = ('"', "'", '"""', "'''", GEMMA_QUOTE)
_BRACKETS = {"[": "]", "(": ")"}
_WORDS = {"True": "true", "False": "false", "None": "null"}
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", '"': '"', "'": "'", "\\": "\\", "/": "/"}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_HEX_ESCAPE = re.compile(r"[xuU][0-9a-fA-F]+(\\u[0-9a-fA-F]{4})?")
_WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r"[^:=,{}\[\]()<>\n]*")
# A client sends a call back inside a request, whose own nesting is limited.
_DEEPEST = 48


def as_json(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)


def escaped(text: str) -> str:
    """As it stands inside a JSON string."""
    return as_json(text)[1:-1]


def copy_value(cursor: Cursor, write: Write, depth: int = 0) -> Waiting[None]:
    if depth > _DEEPEST:
        raise Malformed
    yield from cursor.span(SPACE)
    opening = yield from cursor.take("{", *_BRACKETS, *_QUOTES)
    if opening == "{":
        yield from copy_members(cursor, write, ":", "}", depth)
    elif opening in _BRACKETS:
        yield from _copy_items(cursor, write, _BRACKETS[opening], depth)
    elif opening:
        write('"')
        yield from _copy_string(cursor, opening, lambda text: write(escaped(text)))
        write('"')
    else:
        write(_scalar((yield from cursor.span(_WORD))))


def copy_members(cursor: Cursor, write: Write, equals: str, closing: str, depth: int = 0) -> Waiting[None]:
    """The inside of an object, or a call's keyword arguments. Nothing is written before the first key is known."""
    lead = "{"
    while not (yield from cursor.take_after_space(closing)):
        key = yield from read_key(cursor, equals)
        write(f"{lead}{as_json(key)}: ")
        yield from copy_value(cursor, write, depth + 1)
        lead = ", "
        if (yield from cursor.expect(",", closing)) == closing:
            break
    write("{}" if lead == "{" else "}")


def read_key(cursor: Cursor, equals: str) -> Waiting[str]:
    yield from cursor.span(SPACE)
    pieces: list[str] = []
    if quote := (yield from cursor.take(*_QUOTES)):
        yield from _copy_string(cursor, quote, pieces.append)
    elif bare := (yield from cursor.span(_BARE_KEY)).rstrip():
        pieces.append(bare)
    else:
        raise Malformed
    yield from cursor.expect(equals)
    return "".join(pieces)


def read_value(cursor: Cursor) -> Waiting[Json]:
    pieces: list[str] = []
    yield from copy_value(cursor, pieces.append)
    return json.loads("".join(pieces))


def parse(text: str) -> Json:
    """The value that a whole text spells."""
    cursor = Cursor(text.strip(), is_whole=True)
    try:
        next(read_value(cursor))
    except StopIteration as finished:
        if cursor.at == len(cursor.text):
            return finished.value
    raise Malformed


def _copy_items(cursor: Cursor, write: Write, closing: str, depth: int) -> Waiting[None]:
    write("[")
    lead = ""
    while not (yield from cursor.take_after_space(closing)):
        write(lead)
        yield from copy_value(cursor, write, depth + 1)
        lead = ", "
        if (yield from cursor.expect(",", closing)) == closing:
            break
    write("]")


def _scalar(word: str) -> str:
    word = _WORDS.get(word, word)
    try:
        value = json.loads(word)
    except ValueError:
        raise Malformed from None
    if isinstance(value, float) and not math.isfinite(value):
        raise Malformed
    return word


def _copy_string(cursor: Cursor, quote: str, write: Write) -> Waiting[None]:
    """Writes the string's own characters, and reads its closing quote."""
    if quote == GEMMA_QUOTE:
        yield from _copy_raw_string(cursor, write)
        return
    while (mark := (yield from cursor.until((quote, "\\"), write))) != quote:
        if not mark:
            raise Malformed
        write((yield from _unescape(cursor)))


def _copy_raw_string(cursor: Cursor, write: Write) -> Waiting[None]:
    """Gemma has no escapes. Its quote ends a string only where a string can end."""
    while (yield from cursor.until((GEMMA_QUOTE,), write)):
        space = yield from cursor.measure(SPACE)
        if (yield from cursor.sees(",:]}", space)):
            return
        write(GEMMA_QUOTE)
    raise Malformed


def _unescape(cursor: Cursor) -> Waiting[str]:
    """What follows a backslash. One that escapes nothing is kept, as in Python."""
    letter = yield from cursor.ahead(1)
    if letter in _ESCAPES:
        cursor.at += 1
        return _ESCAPES[letter]
    if letter not in _HEX_DIGITS:
        return "\\"
    escape = yield from cursor.ahead(1 + _HEX_DIGITS[letter])
    if re.fullmatch("u[dD][89abAB]..", escape):  # the first half of a surrogate pair
        escape = yield from cursor.ahead(2 * len(escape) + 1)
    if not _HEX_ESCAPE.fullmatch(escape):
        return "\\"
    try:
        units = f"\\{escape}".encode("ascii").decode("unicode_escape")
        character = units.encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeError:
        return "\\"
    cursor.at += len(escape)
    return character
