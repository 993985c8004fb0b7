"""The four ways in which models write a tool's name and arguments. Each reader passes them to a `CallWriter`."""

import re
from collections.abc import Callable, Mapping

from saguaro.chat import literals
from saguaro.chat.blocks import Blocks
from saguaro.chat.cursor import SPACE, Cursor, Malformed, Waiting
from saguaro.chat.tools import Tool, json_type
from saguaro.json_types import Json

_NAME = re.compile(r"""[^\s<>\[\]{}()"']*""")
_HEADER = re.compile(r"[^{\n]*")
_ELEMENT_KEY = re.compile(r"[^>\n]*")
_PARAMETER_END = "</parameter>"


class CallWriter:
    """One call. It becomes a block with its first argument, so that most false starts are never seen as calls."""

    def __init__(self, tools: Mapping[str, Tool], blocks: Blocks) -> None:
        self._tools = tools
        self._blocks = blocks
        self.tool: Tool | None = None

    def set_name(self, name: Json) -> Tool:
        if self.tool is not None or not isinstance(name, str) or name not in self._tools:
            raise Malformed
        self.tool = self._tools[name]
        return self.tool

    def write(self, arguments: str) -> None:
        assert self.tool is not None
        self._blocks.write("call", arguments, self.tool.name)


ReadCall = Callable[[Cursor, CallWriter], Waiting[None]]


def envelope(cursor: Cursor, call: CallWriter) -> Waiting[None]:
    """{"name": "tide", "arguments": {"port": "Oslo"}}, with its keys in any order."""
    yield from cursor.expect("{")
    unwritten: Json = {}  # arguments that could not be passed on as they came
    has_arguments = False
    while True:
        key = yield from literals.read_key(cursor, ":")
        if key == "name":
            call.set_name((yield from literals.read_value(cursor)))
        elif key in ("id", "type"):
            yield from literals.read_value(cursor)
        elif key not in ("arguments", "parameters") or has_arguments:
            raise Malformed
        elif call.tool is not None and (yield from cursor.take_after_space("{")):
            yield from literals.copy_members(cursor, call.write, ":", "}")
            has_arguments = True
            unwritten = None
        else:
            has_arguments = True
            unwritten = (yield from literals.read_value(cursor)) or {}
        # Small models often leave out the last brace.
        if (yield from cursor.take_after_space(",", "}")) != ",":
            break
    if unwritten is not None:
        arguments = literals.parse(unwritten) if isinstance(unwritten, str) else unwritten
        if call.tool is None or not isinstance(arguments, dict) or not (has_arguments or _closed(cursor)):
            raise Malformed
        call.write(literals.as_json(arguments))


def _closed(cursor: Cursor) -> bool:
    return cursor.text[cursor.at - 1] == "}"


def name_and_object(cursor: Cursor, call: CallWriter) -> Waiting[None]:
    """tide[ARGS]{"port": "Oslo"}. What stands between the name and the brace differs, and says nothing."""
    yield from cursor.take("call:")
    call.set_name((yield from cursor.span(_NAME)))
    yield from cursor.span(_HEADER)
    yield from cursor.expect("{")
    yield from literals.copy_members(cursor, call.write, ":", "}")


def python_call(cursor: Cursor, call: CallWriter) -> Waiting[None]:
    """tide(port="Oslo")"""
    call.set_name((yield from cursor.span(_NAME)))
    yield from cursor.expect("(")
    yield from literals.copy_members(cursor, call.write, "=", ")")


def elements(cursor: Cursor, call: CallWriter) -> Waiting[None]:
    """<function=tide><parameter=port>Oslo</parameter></function>. The tool's schema says what type each value has."""
    yield from cursor.take("<function=")
    tool = call.set_name((yield from cursor.span(_NAME)))
    yield from cursor.expect(">")
    lead = "{"
    while (yield from cursor.expect("<parameter=", "</function>")) == "<parameter=":
        key = yield from cursor.span(_ELEMENT_KEY)
        yield from cursor.expect(">")
        call.write(f"{lead}{literals.as_json(key)}: ")
        lead = ", "
        types = tool.types(key)
        if types == {"string"}:
            call.write('"')
            yield from _element_text(cursor, lambda text: call.write(literals.escaped(text)))
            call.write('"')
        else:
            pieces: list[str] = []
            yield from _element_text(cursor, pieces.append)
            call.write(literals.as_json(_typed("".join(pieces), types)))
    call.write("{}" if lead == "{" else "}")


def _element_text(cursor: Cursor, write: Callable[[str], None]) -> Waiting[None]:
    """One newline at each end belongs to the format. A closing tag counts only where the call goes on after it."""
    yield from cursor.take("\n")
    while mark := (yield from cursor.until((_PARAMETER_END, f"\n{_PARAMETER_END}"), write)):
        space = yield from cursor.measure(SPACE)
        if (yield from cursor.sees(("<parameter=", "</function>"), space)):
            return
        write(mark)
    raise Malformed


def _typed(text: str, types: set[str]) -> Json:
    try:
        value = literals.parse(text)
    except Malformed:
        return text
    fits = json_type(value) in types or "string" not in types
    return value if fits and not isinstance(value, str) else text
