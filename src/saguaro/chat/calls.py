"""Reads calls in any of the ways in which models write a tool's name and arguments."""

import difflib
import re
from collections.abc import Collection, Mapping

from saguaro.chat import elements, literals
from saguaro.chat.blocks import BlockWriter
from saguaro.chat.cursor import SPACE, Cursor, Malformed, Waiting
from saguaro.chat.schema import ANYTHING, Schema
from saguaro.chat.strings import CALL_ENDS, WORD
from saguaro.chat.tools import Tool
from saguaro.json_types import Json, JsonObject

FENCE = "```"
_NAME = re.compile(r"""[^\s<>\[\]{}()"'`,]*""")
_LONGEST_NAME = 256
_SEPARATORS = re.compile(r"[\s;,]*")
_EXTRA_BRACKETS = re.compile(r"[}\])]*")
_NAME_KEYS = ("name", "tool", "tool_name", "function")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
# What may stand between a name and its arguments, and says nothing. The second kind is followed by a word.
_FILLERS = ("[ARGS]", "<|message|>", "json", "code", ":", ",")
_LABELS = ("[CALL_ID]", "<|channel|>", "<|constrain|>")


class CallReader:
    """A call becomes a block with its first argument, so that most false starts are never seen as calls."""

    def __init__(
        self, cursor: Cursor, blocks: BlockWriter, tools: Mapping[str, Tool], withheld: Collection[str]
    ) -> None:
        self._cursor = cursor
        self._blocks = blocks
        self._tools = tools
        self._withheld = withheld
        self._is_marked = False
        self._name = ""
        self.ends: list[int] = []  # of the whole calls, in the model's text

    def read(self, closing: str, is_marked: bool) -> Waiting[None]:
        """Reads the calls that follow an opening, and its closing.

        Behind the model's own mark, a call is surely meant, so it may name any tool, and the client can refuse it.
        """
        cursor = self._cursor
        self._is_marked = is_marked
        if is_fenced := (yield from cursor.take_after_space(FENCE)):
            yield from cursor.span(WORD)
        in_brackets = yield from cursor.take_after_space("[")
        yield from self._call()
        while (yield from self._take_separator(bool(in_brackets))):
            yield from self._call()
        yield from cursor.take_after_space("]" if in_brackets else "")
        yield from cursor.span(_EXTRA_BRACKETS)
        for mark in (FENCE if is_fenced else "", "</function>", closing):
            yield from self._take_closing(mark)

    def _take_separator(self, in_brackets: bool) -> Waiting[bool]:
        """Reads up to the next call of a list, if there is one."""
        cursor = self._cursor
        separators = yield from cursor.measure(_SEPARATORS)
        follows = bool((yield from cursor.sees(("{", "<function="), separators)))
        if in_brackets and not follows:
            name_end = yield from cursor.measure(_NAME, separators)
            follows = name_end > separators and bool((yield from cursor.sees("(", name_end)))
        if follows or (in_brackets and (yield from cursor.sees("]", separators))):
            cursor.at += separators
        return follows

    def _take_closing(self, mark: str) -> Waiting[None]:
        """The reply may end in the middle of it."""
        cursor = self._cursor
        if not mark or (yield from cursor.take_after_space(mark)):
            return
        space = yield from cursor.measure(SPACE)
        rest = cursor.text[cursor.at + space : cursor.at + space + len(mark)]
        if rest and mark.startswith(rest):
            cursor.at = len(cursor.text)

    def _call(self) -> Waiting[None]:
        cursor = self._cursor
        self._name = ""
        if (yield from cursor.take_after_space("{")):
            yield from self._envelope()
        else:
            yield from self._name_and_arguments()
        self._blocks.close()
        # The closing mark is a part of a call that would not be whole without it.
        space = yield from cursor.measure(SPACE)
        closing = yield from cursor.sees(CALL_ENDS, space)
        self.ends.append(cursor.at + space + len(closing) if closing else cursor.at)

    def _name_and_arguments(self) -> Waiting[None]:
        """tide(port="Oslo"), tide[ARGS]{"port": "Oslo"}, call:tide{port:"Oslo"}, or <function=tide> and elements."""
        cursor = self._cursor
        yield from cursor.take_after_space("call:", "<function=", "<function name=")
        yield from cursor.span(SPACE)
        quote = yield from cursor.take('"', "'")
        schema = self._set_name((yield from cursor.span(_NAME)).removesuffix(":"))
        yield from cursor.take(quote)
        yield from cursor.take(">")
        while mark := (yield from cursor.take_after_space(*_FILLERS, *_LABELS)):
            if mark in _LABELS:
                yield from cursor.span(WORD)
        if (yield from cursor.take("(")):
            yield from self._python_arguments(schema)
        elif (yield from cursor.take_after_space("{")):
            yield from literals.copy_members(cursor, self._write, "}", schema)
        elif (yield from cursor.sees_after_space((*elements.OPENINGS, "</function>"))):
            yield from elements.copy_elements(cursor, self._write, schema)
        elif self._name in self._tools and (yield from cursor.sees_after_space(CALL_ENDS)):
            self._write("{}")
        else:
            raise Malformed

    def _python_arguments(self, schema: Schema) -> Waiting[None]:
        """They may also come as one object, unless that can be the first of them."""
        first = next(iter(schema.properties.values()), ANYTHING)
        if "object" not in first.types and (yield from self._cursor.take_after_space("{")):
            yield from literals.copy_members(self._cursor, self._write, "}", schema)
            yield from self._cursor.take_after_space(")")
        else:
            yield from literals.copy_members(self._cursor, self._write, ")", schema)

    def _envelope(self, is_inner: bool = False) -> Waiting[None]:
        """{"name": "tide", "arguments": {"port": "Oslo"}}, with its keys in any order, after its first brace."""
        cursor = self._cursor
        schema = ANYTHING
        is_written = False
        members: JsonObject = {}  # that could not be passed on as they came
        # Small models often leave out the last brace.
        while not (is_closed := (yield from cursor.take_after_space("}"))):
            key = yield from literals.read_key(cursor)
            is_first_name = key in _NAME_KEYS and not self._name
            if is_first_name and not is_inner and (yield from cursor.take_after_space("{")):
                yield from self._envelope(is_inner=True)
                is_written = True
            elif is_first_name:
                schema = self._set_name((yield from literals.read_value(cursor)))
            elif key in _ARGUMENT_KEYS and self._name and not is_written and (yield from cursor.take_after_space("{")):
                yield from literals.copy_members(cursor, self._write, "}", schema)
                is_written = True
            elif self._is_marked or key in ("id", "type", *_ARGUMENT_KEYS):
                members[key] = yield from literals.read_value(cursor)
            else:
                raise Malformed
            if not (yield from self._take_comma()):
                is_closed = (yield from cursor.take_after_space("}")) or (yield from cursor.sees_after_space(CALL_ENDS))
                break
        if is_written and members.keys() & schema.properties.keys() - {"id", "type"}:
            raise Malformed  # an argument stands outside the others, which have been passed on
        if not is_written:
            self._write_members(members, schema, bool(is_closed))

    def _take_comma(self) -> Waiting[bool]:
        """Reads up to an envelope's next key, if there is one. The comma may be missing."""
        cursor = self._cursor
        separators = yield from cursor.measure(_SEPARATORS)
        if (yield from cursor.sees("{", separators)):
            return False
        has_comma = yield from cursor.take_after_space(",")
        return bool(has_comma or (yield from cursor.sees_after_space('"')))

    def _write_members(self, members: JsonObject, schema: Schema, is_closed: bool) -> None:
        """The arguments came before the name, or as a string, or beside the name."""
        key = next((key for key in _ARGUMENT_KEYS if key in members and key not in schema.properties), None)
        if key is None:
            arguments = {key: members[key] for key in members if key in schema.properties or key not in ("id", "type")}
        else:
            arguments = members[key] or {}
        if not self._name or not (key or (is_closed and (self._is_marked or self._name in self._tools))):
            raise Malformed
        arguments = literals.parse(arguments if isinstance(arguments, str) else literals.as_json(arguments), schema)
        if not isinstance(arguments, dict):
            raise Malformed
        self._write(literals.as_json(arguments))

    def _set_name(self, name: Json) -> Schema:
        if not isinstance(name, str) or not 0 < len(name) <= _LONGEST_NAME:
            raise Malformed
        if name not in self._tools:
            name = name.strip().removeprefix("functions.")
        is_meant = self._is_marked or name in self._tools or difflib.get_close_matches(name, self._tools, cutoff=0.8)
        if not name or not is_meant or name in self._withheld:
            raise Malformed
        self._name = name
        return self._tools[name].schema if name in self._tools else ANYTHING

    def _write(self, arguments: str) -> None:
        self._blocks.write("call", arguments, self._name)
