"""Reads arguments that are written as elements: <parameter=port>Oslo</parameter>. The schema gives their types."""

import re
from collections.abc import Collection

from saguaro.chat import literals
from saguaro.chat.cursor import SPACE, Cursor, Malformed, Waiting, Write
from saguaro.chat.schema import Schema
from saguaro.json_types import Json

OPENINGS = ("<parameter=", "<parameter name=")
_CLOSING = "</parameter>"
_FUNCTION_END = "</function>"
_CALL_END = "</tool_call>"
_KEY = re.compile(r"[^<>\n]*")
# Where a string will do, 007 and +353 are strings.
_NOT_A_NUMBER = re.compile(r"0[0-9]|\+|[0-9]+\.$|none$")
# One newline at each end of a value belongs to the format.
_VALUE_ENDS = tuple(line + mark for mark in (_CLOSING, _FUNCTION_END, _CALL_END, *OPENINGS) for line in ("", "\n"))


def copy_elements(cursor: Cursor, write: Write, schema: Schema) -> Waiting[None]:
    """Reads up to the end of the function, or up to the end of the call where that is missing."""
    lead = "{"
    given: set[str] = set()
    while not (yield from cursor.sees_after_space((_CALL_END,))):
        mark = yield from cursor.expect(*OPENINGS, _FUNCTION_END, _CLOSING)
        if mark == _FUNCTION_END:
            break
        if mark == _CLOSING:
            continue
        key = _unquoted((yield from cursor.span(_KEY)))
        if not (yield from cursor.take(">")) and not (yield from cursor.sees("\n")):
            raise Malformed
        yield from cursor.take(f"{mark}{key}>")  # the tag may be doubled
        given.add(key)
        member = schema.member(key)
        if member.types == {"string"} and not member.words:
            write(f'{lead}{literals.as_json(key)}: "')
            yield from _copy_text(cursor, lambda text: write(literals.escaped(text)), schema, given)
            write('"')
        else:
            pieces: list[str] = []
            yield from _copy_text(cursor, pieces.append, schema, given)
            value = _typed("".join(pieces), member)
            if value in (None, "") and not literals.fits(value, member) and not schema.requires(key):
                continue
            write(f"{lead}{literals.as_json(key)}: {literals.as_json(value)}")
        lead = ", "
    write("{}" if lead == "{" else "}")


def _copy_text(cursor: Cursor, write: Write, schema: Schema, given: Collection[str]) -> Waiting[None]:
    """A value has no escapes, so a tag ends it only where what follows bears that out. Its own tag may be missing."""
    has_own_lines = bool((yield from cursor.take("\n")))
    closed_at = 0  # where the next closing tag is known to stand
    while found := (yield from cursor.until(_VALUE_ENDS, write)):
        mark = found.lstrip("\n")
        may_end = found != mark or not has_own_lines
        if mark == _CLOSING and (yield from _sees_more_of_call(cursor)):
            return
        if found == f"\n{_CLOSING}" and (yield from _sees_doubled_closing(cursor)):
            return
        if mark in OPENINGS:
            ends = may_end and (yield from _sees_new_key(cursor, schema, given))
        elif cursor.at > closed_at and (yield from _may_end_call(cursor, mark, may_end)):
            following, closed_at = yield from cursor.next_of((_CLOSING, "<function="))
            ends = following != _CLOSING
        else:
            ends = False
        if ends:
            cursor.at -= len(mark)
            return
        write(found)
    raise Malformed


def _sees_more_of_call(cursor: Cursor, offset: int = 0) -> Waiting[bool]:
    return bool((yield from cursor.sees_after_space((*OPENINGS, _FUNCTION_END), offset)))


def _sees_doubled_closing(cursor: Cursor) -> Waiting[bool]:
    return bool((yield from cursor.sees((_CLOSING,)))) and (yield from _sees_more_of_call(cursor, len(_CLOSING)))


def _sees_new_key(cursor: Cursor, schema: Schema, given: Collection[str]) -> Waiting[bool]:
    length = yield from cursor.measure(_KEY)
    key = _unquoted((yield from cursor.ahead(length)))
    return key not in given and (key in schema.properties or not schema.properties)


def _may_end_call(cursor: Cursor, mark: str, starts_line: bool) -> Waiting[bool]:
    """Whether the mark that has just been read may be one of the last of a call that lacks another."""
    if mark == _CALL_END:
        return starts_line
    space = yield from cursor.measure(SPACE)
    if (yield from cursor.sees((_CALL_END,), space)):
        return True
    return mark == _FUNCTION_END and starts_line and (yield from cursor.only_space_is_left())


def _typed(text: str, schema: Schema) -> Json:
    if not schema.allows("string"):
        text = text.strip().removeprefix(_CLOSING).removesuffix(_CLOSING)
    for word in (text, _unquoted(text)):
        if word in schema.words:
            return word
    try:
        value = literals.parse(text, schema)
    except Malformed:
        return literals.conformed(text, schema)
    may_be_text = isinstance(value, str) or not literals.fits(value, schema) or _NOT_A_NUMBER.match(text.strip())
    return text if may_be_text and schema.allows("string") else value


def _unquoted(text: str) -> str:
    return text.strip().strip("\"'")
