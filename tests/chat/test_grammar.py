"""The grammar of a reply lets through what a model of that format would write, and only what the parser can read."""

import json
import random

import jsonschema
import numpy as np
import pytest

from saguaro.chat import formats
from saguaro.chat.formats import FORMATS, GEMMA, HARMONY, LLAMA, PLAIN, QWEN_XML
from saguaro.chat.grammar import reply_grammar
from saguaro.chat.parser import parse
from saguaro.chat.reading import Reading
from saguaro.chat.template import Rendered
from saguaro.chat.tools import Tool
from saguaro.grammars.compiler import Grammars
from saguaro.text.tokenizer import Tokenizer
from tests import tiny

SCHEMAS = {
    "edit": {
        "properties": {
            "a": {"type": "integer", "minimum": 0, "maximum": 9},
            "mode": {"$ref": "#/$defs/mode"},
            "text": {"type": "string"},
            "z": {"type": "array", "items": {"$ref": "#/$defs/mode"}, "maxItems": 2},
        },
        "required": ["mode"],
        "$defs": {"mode": {"enum": ["r", "rw"]}},
    },
    "code": {"properties": {"key": {"type": "string", "pattern": "^[a-c]{2}$"}}, "required": ["key"]},
    "odd": {"properties": {"a b": {"type": "boolean"}}, "required": ["a b"]},
    "now": {"properties": {}},
}
SCHEMAS = {name: {"type": "object", **schema, "additionalProperties": False} for name, schema in SCHEMAS.items()}
TOOLS = {name: Tool(name, schema, True, {}) for name, schema in SCHEMAS.items()}
EDIT = {"mode": "rw", "text": " a\n<b>", "z": ["r"]}
ANSWER = {"json": {"const": {"name": 1}}}


class Model:
    """A tokenizer, with a format's marks as single tokens or not."""

    def __init__(self, own, has_tokens):
        wrapped = tiny.byte_tokenizer()
        if has_tokens:
            marks = [own.opening, own.closing, own.head, *own.thinking, *own.framing, '<|"|>']
            wrapped.add_tokens(sorted(set(formats.tags_in(*marks)) - {"<function=NAME>"}))
        self.own, self.tokenizer = own, Tokenizer(wrapped)
        self.grammars = Grammars(self.tokenizer.as_json)

    def start(self, answer=None, must_call=False, tools=TOOLS, may_think=False, open_thinking=None):
        rendered = Rendered("", Reading(self.own, tools, open_thinking), may_think)
        return self.grammars.start(reply_grammar(rendered, answer, must_call, self.tokenizer.added_tokens))

    def allowed(self, prefix):
        return prefix.allowed(len(self.tokenizer.wrapped), (tiny.EOS,))

    def accepts(self, prefix, text):
        for token in [*self.tokenizer.encode(text, special_tokens=False), tiny.EOS]:
            if not self.allowed(prefix)[token]:
                return False
            prefix = prefix.after(token)
        return True


@pytest.fixture(scope="module", params=[(own, tokens) for own in (PLAIN, *FORMATS) for tokens in (True, False)])
def model(request):
    return Model(*request.param)


def test_a_forced_call_is_in_the_models_own_format(model):
    write = model.own.write
    assert model.accepts(model.start(must_call=True), write("edit", EDIT))
    assert model.accepts(model.start(must_call=True), write("now", {}))
    for wrong in ("Hello", write("edit", {"mode": "x"}), write("edit", {"a": 1}), write("other", {})):
        assert not model.accepts(model.start(must_call=True), wrong)


def test_whatever_is_forced_is_read_as_a_call_that_follows_its_schema(model):
    rng, called = random.Random(0), set()
    for _ in range(40):
        prefix, tokens = model.start(must_call=True), []
        while len(tokens) < 150 and (token := rng.choice(np.flatnonzero(model.allowed(prefix)).tolist())) != tiny.EOS:
            tokens.append(token)
            prefix = prefix.after(token)
        if len(tokens) < 150:  # else it is lost in a free string
            [call] = parse(Reading(model.own, TOOLS), model.tokenizer.decode(tokens))
            jsonschema.validate(json.loads(call.text), SCHEMAS[call.name])
            called.add(call.name)
    assert len(called) >= 3


def test_strict_tools_leave_the_model_free_to_answer(model):
    own = model.own
    lead = "" if own in (HARMONY, LLAMA) else "A <remark>.\n"
    assert model.accepts(model.start(), f"{own.answer_opening}No [tool] is needed.")
    assert model.accepts(model.start(), lead + own.write("edit", EDIT))
    assert not model.accepts(model.start(), lead + own.write("edit", {"mode": "x"}))


def test_beside_a_schema_the_model_can_still_call(model):
    own = PLAIN if model.own is LLAMA else model.own
    assert model.accepts(model.start(ANSWER), own.write("edit", EDIT))
    assert model.accepts(model.start(ANSWER), f'{own.answer_opening}{{"name": 1}}')
    assert not model.accepts(model.start(ANSWER), f"{own.answer_opening}Hello")


@pytest.mark.parametrize(("wanted", "answer"), [(ANSWER, '{"name": 1}'), ({"regex": "a+"}, "aa")])
def test_the_model_reasons_before_its_structured_answer(model, wanted, answer):
    thinking, answer = model.own.thinking, model.own.answer_opening + answer
    thought = f"So {{x}} < 1.{thinking.pad}{thinking.closing}{thinking.gap}"
    assert model.accepts(model.start(wanted, tools={}, open_thinking=thinking), thought + answer)
    assert not model.accepts(model.start(wanted, tools={}, open_thinking=thinking), answer)
    for reply in (thinking.opening + thought + answer, answer):
        assert model.accepts(model.start(wanted, tools={}, may_think=True), reply)


def test_raw_strings_are_written_as_the_family_writes_them():
    assert QWEN_XML.write("f", {"a": "x", "b": 1}) == (
        "<tool_call>\n<function=f>\n<parameter=a>\nx\n</parameter>\n<parameter=b>\n1\n</parameter>\n</function>\n</tool_call>"
    )
    assert GEMMA.write("f", {"a": "x", "b": 1}) == '<|tool_call>call:f{a:<|"|>x<|"|>,b:1}<tool_call|>'
