"""Builds the grammar of a whole reply: free reasoning first, then calls in the model's own format or an answer."""

import json
import re
from collections.abc import Mapping

from saguaro.cancellation import checkpoint
from saguaro.chat import formats
from saguaro.chat.formats import Format, Pairs, ThinkingMarks
from saguaro.chat.literals import as_json, escaped
from saguaro.chat.template import Rendered
from saguaro.chat.tools import Tool
from saguaro.grammars.schemas import as_lark, each_enforceable, json_rule
from saguaro.json_types import JsonMapping

_ANY_TEXT = "/(?s:.*)/"
_PLAIN_WORD = re.compile(r"[\w.-]+")
# A schema with no other keys than these can be written argument by argument.
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", "$defs", "definitions", "x-guidance"}
_NOTES = {"title", "description", "default", "examples", "$schema"}
_MAX_PAIRS = 64
# Each argument that refers to a definition gets a copy of them all. This bounds the characters of those copies.
_MAX_COPIED = 1 << 16


def reply_grammar(
    rendered: Rendered, answer: JsonMapping | None, must_call: bool, added_tokens: Mapping[str, int]
) -> str | None:
    """`answer` is the request's structured output. The result is None if nothing is constrained."""
    reading = rendered.reading
    tools = list(reading.tools.values())
    if not (answer or must_call or any(tool.strict for tool in tools)):
        return None
    may_think = reading.open_thinking is not None or rendered.may_think
    if answer and not (tools or may_think or reading.format.answer_opening):
        return as_lark(answer)

    own = reading.format
    if answer and not must_call and not own.opening:
        own = formats.PLAIN  # the grammar's lexer could not tell a bare call from the answer
    lark = _Lark(added_tokens)
    if must_call:
        body = f"{lark.literal(own.opening)} {_call(lark, own, tools)}"
    elif answer:
        body = f"{lark.literal(own.answer_opening)} {lark.rule(_nested(answer))}"
        if tools:
            body += f" | {lark.literal(own.opening)} {_call(lark, own, tools)}"
    else:
        body = _free_text_or_calls(lark, own, tools)

    if reading.open_thinking is not None:
        return lark.grammar(f"{_thought(lark, reading.open_thinking)} ({body})")
    if rendered.may_think:
        return lark.grammar(f"({lark.literal(own.thinking.opening)} {_thought(lark, own.thinking)})? ({body})")
    return lark.grammar(body)


class _Lark:
    """Collects rules. A tag that the tokenizer has as one token is named by its id: llguidance sees no text in it."""

    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        self._added_tokens = added_tokens
        self._rules: list[str] = []

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def rule(self, body: str, attributes: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {body}")
        return name

    def literal(self, text: str) -> str:
        return " ".join(self._symbols(text))

    def text_until(self, mark: str) -> str:
        """Any text, and then the mark."""
        first, *rest = self._symbols(mark)
        is_token = not first.startswith('"')
        reached = f"{_ANY_TEXT} {first}" if is_token else self.rule(f"{_ANY_TEXT} {first}", "[lazy]")
        return " ".join([reached, *rest])

    def _symbols(self, text: str) -> list[str]:
        symbols = []
        plain = ""
        for piece in formats.TAG.split(text):
            if piece in self._added_tokens:
                symbols += [as_json(plain), f"<[{self._added_tokens[piece]}]>"]
                plain = ""
            else:
                plain += piece
        return [symbol for symbol in [*symbols, as_json(plain)] if symbol != '""']


def _nested(answer: JsonMapping) -> str:
    return json_rule(answer["json"]) if "json" in answer else f"%lark {{\n{as_lark(answer)}\n}}"


def _thought(lark: _Lark, thinking: ThinkingMarks) -> str:
    gap = f"({lark.literal(thinking.pad)} | {lark.literal(thinking.gap)})?" if thinking.gap.isspace() else None
    return f"{lark.text_until(thinking.closing)} {gap or lark.literal(thinking.gap)}"


def _free_text_or_calls(lark: _Lark, own: Format, tools: list[Tool]) -> str:
    """The model chooses. Once it opens a call, the call is held to its schema."""
    call = _call(lark, own, tools)
    if not own.opening:
        return rf"{call} | /\s*[^\s{{](?s:.*)/"
    if own.framing:
        return f"{lark.literal(own.opening)} {call} | {lark.literal(own.answer_opening)} {_ANY_TEXT}"
    return f"({lark.text_until(own.opening)} {call})* {_ANY_TEXT}"


def _call(lark: _Lark, own: Format, tools: list[Tool]) -> str:
    """All that follows the opening, for a call of any of the tools."""
    loose = [tool for tool in tools if not tool.strict]
    enforced = dict(zip((tool.name for tool in loose), each_enforceable(list(map(_schema_of, loose))), strict=True))
    calls = (_call_of(lark, own, tool, enforced.get(tool.name) or _schema_of(tool)) for tool in tools)
    return lark.rule(" | ".join(calls))


def _schema_of(tool: Tool) -> JsonMapping:
    return {**(tool.parameters or {"additionalProperties": False}), "type": "object"}


def _call_of(lark: _Lark, own: Format, tool: Tool, schema: JsonMapping) -> str:
    checkpoint()
    head, tail = own.head, own.tail
    is_word = _PLAIN_WORD.fullmatch(tool.name)
    pairs = _pairs(lark, own.pairs, Tool(tool.name, schema, tool.strict, {})) if own.pairs and is_word else None
    if pairs is None and (own.pairs or not (is_word or '"NAME"' in head or own.framing)):
        head, tail = formats.ENVELOPE_HEAD, "}"  # JSON can carry what the format cannot
    arguments = lark.rule(json_rule(schema)) if pairs is None else pairs
    return f"{lark.literal(head.replace('NAME', escaped(tool.name)))} {arguments} {lark.literal(tail + own.closing)}"


def _pairs(lark: _Lark, pairs: Pairs, tool: Tool) -> str | None:
    """The arguments one by one, in the schema's order. None if the schema cannot be enforced that way."""
    if not _is_plain(tool):
        return None
    keys = sorted(tool.properties, key=str.lower) if pairs.is_sorted else list(tool.properties)
    values = [_value(lark, pairs, tool, key) for key in keys]
    if None in values:
        return None
    # From the last argument backwards: what may follow if none has been written yet, and if one has.
    as_first = as_later = ""
    for key, value in reversed(list(zip(keys, values, strict=True))):
        pair = lark.rule(f"{lark.literal(pairs.before.replace('KEY', key))} {value}")
        separated = f"{lark.literal(pairs.between)} {pair}"
        if key in tool.parameters.get("required", ()):
            as_first = lark.rule(f"{pair} {as_later}")
            as_later = lark.rule(f"{separated} {as_later}")
        else:
            as_first = lark.rule(f"{pair} {as_later} | {as_first}" if as_first else f"{pair}?")
            as_later = lark.rule(f"({separated})? {as_later}")
    return as_first


def _is_plain(tool: Tool) -> bool:
    schema = tool.parameters
    properties = tool.properties
    required = schema.get("required", [])
    text = json.dumps(schema)
    references = re.findall(r'"\$ref": "([^"]*)', text)
    return (
        schema.keys() <= _PLAIN_OBJECT | _NOTES
        and len(properties) <= _MAX_PAIRS
        and min(len(references), len(properties)) * len(text) <= _MAX_COPIED
        and (schema.get("additionalProperties") is False or "properties" in schema)
        and not isinstance(schema.get("additionalProperties"), Mapping)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
        and all(_PLAIN_WORD.fullmatch(key) and isinstance(own, Mapping) for key, own in properties.items())
        and all(reference.startswith(("#/$defs/", "#/definitions/")) for reference in references)
    )


def _value(lark: _Lark, pairs: Pairs, tool: Tool, key: str) -> str | None:
    """An argument's value and what follows it."""
    types = tool.schema.member(key).types
    alternatives = tool.schema.member(key).alternatives
    may_be_raw = pairs.quote is not None and (types == {"string"} or not pairs.quote)
    if may_be_raw and ("string" in types or not types):
        if alternatives and all(one.keys() <= {"type"} | _NOTES for one in alternatives):
            return f"{lark.literal(pairs.quote or '')} {lark.text_until(f'{pairs.quote}{pairs.after}')}"
        if types == {"string"} and all(isinstance(one.get("enum"), list) and one["enum"] for one in alternatives):
            words = [word for one in alternatives for word in one["enum"]]
            return f"({' | '.join(lark.literal(f'{pairs.quote}{word}{pairs.quote}{pairs.after}') for word in words)})"
        if not pairs.quote:
            return None  # quotes would be taken for a part of the text
    own = tool.properties[key]
    shared = ("x-guidance", "$defs", "definitions") if "$ref" in json.dumps(own) else ("x-guidance",)
    schema = {**own, **{name: tool.parameters[name] for name in shared if name in tool.parameters}}
    return f"{lark.rule(json_rule(schema))} {lark.literal(pairs.after)}"
