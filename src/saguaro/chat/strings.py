"""Reads a quoted string while it arrives, in JSON's, Python's or Gemma's quotes."""

import re

from saguaro.chat.cursor import SPACE, Cursor, Malformed, Waiting, Write

GEMMA_QUOTE = '<|"|>'
CALL_ENDS = ("</tool_call>", "</function>", "<tool_call|>", "<|tool_call_end|>", "<|call|>")
QUOTES = ('"', "'", '"""', "'''", GEMMA_QUOTE)
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", '"': '"', "'": "'", "\\": "\\", "/": "/"}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_HEX_ESCAPE = re.compile(r"[xuU][0-9a-fA-F]+(\\u[0-9a-fA-F]{4})?")
WORD = re.compile(r"[\w.+-]*")
_BLANKS = re.compile(r"[ \t]*")


def sees_key(cursor: Cursor, offset: int = 0) -> Waiting[bool]:
    """Whether a word and its colon or equals sign stand ahead."""
    start = yield from cursor.measure(SPACE, offset)
    end = yield from cursor.measure(WORD, start)
    return end > start and bool((yield from cursor.sees_after_space(":=", end)))


def copy_string(cursor: Cursor, quote: str, write: Write, is_key: bool = False) -> Waiting[None]:
    """Writes the string's own characters, and reads its closing quote. Quotes inside it may lack their backslash."""
    if quote == GEMMA_QUOTE:
        yield from _copy_raw_string(cursor, write)
        return
    inner_quotes = 0
    while mark := (yield from cursor.until((quote, "\\"), write)):
        if mark != quote:
            write((yield from _unescape(cursor)))
        elif is_key or (yield from _may_end_string(cursor)):
            break
        else:
            is_apostrophe = quote == "'" and cursor.text[cursor.at - 2].isalpha() and not inner_quotes % 2
            inner_quotes += not is_apostrophe
            write(quote)
    # An odd quote means that the string's own end is missing, and that it has run into what follows.
    if not mark or inner_quotes % 2:
        raise Malformed


def _may_end_string(cursor: Cursor) -> Waiting[bool]:
    blanks = yield from cursor.measure(_BLANKS)
    following = (yield from cursor.ahead(blanks + 1))[blanks:]
    if following in ",:]})\r\n" or (yield from cursor.sees(CALL_ENDS, blanks)):
        return True
    return bool(blanks) and (following in QUOTES or (yield from sees_key(cursor)))  # a comma is missing


def _copy_raw_string(cursor: Cursor, write: Write) -> Waiting[None]:
    """Gemma has no escapes. Its quote ends a string only where a string can end."""
    while mark := (yield from cursor.until((GEMMA_QUOTE, ","), write)):
        if mark == GEMMA_QUOTE and (yield from _may_end_raw_string(cursor)):
            return
        if mark == "," and (yield from _sees_raw_member(cursor)):  # the closing quote is missing
            return
        write(mark)
    raise Malformed


def _may_end_raw_string(cursor: Cursor, offset: int = 0) -> Waiting[bool]:
    if (yield from cursor.sees_after_space(",:]}", offset)) or (yield from _sees_raw_member(cursor, offset)):
        return True
    space = yield from cursor.measure(SPACE, offset)
    end = yield from cursor.sees(CALL_ENDS, space)
    return bool(end) and (yield from cursor.only_space_is_left(space + len(end)))


def _sees_raw_member(cursor: Cursor, offset: int = 0) -> Waiting[bool]:
    """Whether a key and the quote that opens its string stand ahead."""
    key_end = yield from cursor.measure(WORD, offset)
    opening = yield from cursor.sees((f":{GEMMA_QUOTE}",), key_end)
    if key_end == offset or not opening:
        return False
    return not (yield from cursor.sees_after_space(",:]}", key_end + len(opening)))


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
