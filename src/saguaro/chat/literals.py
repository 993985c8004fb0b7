"""Rewrites a value as JSON while it arrives. It may be in JSON, in Python's syntax or in Gemma's, or in a mix of them.

Where its schema forbids the value's type and it can be read as one that is allowed, it is. Whatever has been written is
the start of valid JSON, even if the value then turns out to be malformed.
"""

import contextlib
import json
import math
import re

from saguaro.chat.cursor import SPACE, Cursor, Malformed, Waiting, Write
from saguaro.chat.schema import ANYTHING, Schema, json_type
from saguaro.chat.strings import CALL_ENDS, QUOTES, WORD, copy_string, sees_key
from saguaro.json_types import Json

_BRACKETS = {"[": "]", "(": ")"}
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_UNQUOTED = re.compile(r"""[^,{}\[\]()<"\n]*""")
_BARE_KEY = re.compile(r"[^:=,{}\[\]()<>\n]*")
_NOT_ONE_ITEM = re.compile(r"[,\n]|^\s*([\[({]|$|null$|None$)")
# A client sends a call back inside a request, whose own nesting is limited.
_DEEPEST = 48


def as_json(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)


def escaped(text: str) -> str:
    """As it stands inside a JSON string."""
    return as_json(text)[1:-1]


def copy_value(cursor: Cursor, write: Write, schema: Schema = ANYTHING, depth: int = 0) -> Waiting[None]:
    if depth > _DEEPEST:
        raise Malformed
    yield from cursor.span(SPACE)
    opening = yield from cursor.sees(("{", *_BRACKETS, *QUOTES))
    written_type = "object" if opening == "{" else "array" if opening in _BRACKETS else "string"
    if not opening:
        write(as_json((yield from _read_unquoted(cursor, schema))))
    elif not schema.allows(written_type):
        value = yield from read_value(cursor, depth=depth)
        write(as_json(conformed(value, schema, depth)))
    else:
        cursor.at += len(opening)
        if opening == "{":
            yield from copy_members(cursor, write, "}", schema, depth)
        elif opening in _BRACKETS:
            yield from _copy_items(cursor, write, _BRACKETS[opening], schema, depth)
        else:
            write('"')
            yield from copy_string(cursor, opening, lambda text: write(escaped(text)))
            write('"')


def copy_members(cursor: Cursor, write: Write, closing: str, schema: Schema, depth: int = 0) -> Waiting[None]:
    """The inside of an object, or a call's arguments in Python. Nothing is written before the first key is known."""
    lead = "{"
    positional = iter(schema.properties if closing == ")" else ())
    while not (yield from _take_closing(cursor, closing)):
        key = None if (yield from sees_key(cursor)) else next(positional, None)
        if key is None:
            key = yield from read_key(cursor)
            positional = iter(())
        if not (yield from _take_null_for_absent(cursor, schema, key)):
            write(f"{lead}{as_json(key)}: ")
            yield from copy_value(cursor, write, schema.member(key), depth + 1)
            lead = ", "
        yield from cursor.take_after_space(",")
    write("{}" if lead == "{" else "}")


def read_key(cursor: Cursor) -> Waiting[str]:
    yield from cursor.span(SPACE)
    pieces: list[str] = []
    if quote := (yield from cursor.take(*QUOTES)):
        yield from copy_string(cursor, quote, pieces.append, is_key=True)
    elif bare := (yield from cursor.span(_BARE_KEY)).rstrip("\"' \t\r"):
        pieces.append(bare)
    else:
        raise Malformed
    yield from cursor.expect(":", "=")
    return "".join(pieces)


def read_value(cursor: Cursor, schema: Schema = ANYTHING, depth: int = 0) -> Waiting[Json]:
    pieces: list[str] = []
    yield from copy_value(cursor, pieces.append, schema, depth)
    return json.loads("".join(pieces))


def parse(text: str, schema: Schema = ANYTHING, depth: int = 0) -> Json:
    """The value that a whole text spells."""
    cursor = Cursor(text.strip(), is_whole=True)
    try:
        next(read_value(cursor, schema, depth))
    except StopIteration as finished:
        if cursor.at == len(cursor.text):
            return finished.value
    raise Malformed


def conformed(value: Json, schema: Schema, depth: int = 0) -> Json:
    """The value as a type that the schema allows, if it can be read as one. Otherwise it stays as it is."""
    if fits(value, schema) or value is None:
        return value
    if isinstance(value, str):
        with contextlib.suppress(Malformed):
            is_nested = value.lstrip().startswith(("{", *_BRACKETS, *QUOTES))
            spelt = parse(value, schema, depth + 1) if is_nested else _scalar(value.strip())
            if fits(spelt, schema):
                return spelt
        if not value.strip() and schema.allows("null"):
            return None
    elif isinstance(value, list) and len(value) == 1 and not isinstance(value[0], dict):
        only = conformed(value[0], schema, depth + 1)
        if fits(only, schema):
            return only
    if schema.allows("string"):
        return as_json(value)
    if schema.allows("boolean") and value in (0, 1, "0", "1"):
        return value in (1, "1")
    return _as_only_item(value, schema, depth)


def fits(value: Json, schema: Schema) -> bool:
    is_whole = isinstance(value, float) and value.is_integer()
    return schema.allows("integer" if is_whole else json_type(value))


def _as_only_item(value: Json, schema: Schema, depth: int) -> Json:
    """A list of one, where a list is wanted. A text that may be several items, or none, has no one reading."""
    items = schema.item(0)
    if not schema.allows("array") or "array" in items.types or (isinstance(value, str) and _NOT_ONE_ITEM.search(value)):
        return value
    with contextlib.suppress(Malformed):
        if fits(item := parse(as_json(value), items, depth + 1), items):
            return [item]
    return value


def _take_closing(cursor: Cursor, closing: str) -> Waiting[bool]:
    """The mark that ends the whole call also closes the brackets that the model left open."""
    return bool((yield from cursor.take_after_space(closing)) or (yield from cursor.sees_after_space(CALL_ENDS)))


def _take_null_for_absent(cursor: Cursor, schema: Schema, key: str) -> Waiting[bool]:
    """Models write null for an optional argument that they mean to leave out."""
    if schema.member(key).allows("null") or schema.requires(key):
        return False
    yield from cursor.span(SPACE)
    null = yield from cursor.sees(("null", "None"))
    if not (null and (yield from cursor.sees_after_space(",})", len(null)))):
        return False
    cursor.at += len(null)
    return True


def _copy_items(cursor: Cursor, write: Write, closing: str, schema: Schema, depth: int) -> Waiting[None]:
    write("[")
    index = 0
    while not ((yield from _take_closing(cursor, closing)) or (yield from cursor.sees_after_space("}"))):
        write(", " if index else "")
        yield from copy_value(cursor, write, schema.item(index), depth + 1)
        index += 1
        has_comma = yield from cursor.take_after_space(",")
        if not has_comma and not (yield from cursor.sees_after_space(("]", ")", "}", *CALL_ENDS))):
            raise Malformed
    write("]")


def _read_unquoted(cursor: Cursor, schema: Schema) -> Waiting[Json]:
    """A number, a word such as true, or a string whose quotes the model left out."""
    is_string = "string" in schema.types
    length = yield from cursor.measure(WORD)
    if is_string and not (yield from sees_key(cursor, length)):
        length = yield from cursor.measure(_UNQUOTED)
    text = (yield from cursor.ahead(length)).rstrip()
    cursor.at += len(text)
    if not text or (yield from cursor.sees(QUOTES)):
        raise Malformed
    try:
        value = _scalar(text)
    except Malformed:
        if is_string:
            return text
        raise
    # A number that should be a string keeps its own digits, as in 1.10 or 007.
    return text if is_string and value is not None and not fits(value, schema) else conformed(value, schema)


def _scalar(word: str) -> Json:
    if word.lower() in _WORDS:
        return _WORDS[word.lower()]
    if _NUMBER.fullmatch(word):
        with contextlib.suppress(ValueError):
            return int(word)
        if math.isfinite(number := float(word)):
            return number
    raise Malformed
