"""A call that is slightly off is read, and a format's own marks never reach the answer."""

import json
import random
import re

import jsonschema
import pytest

from saguaro.chat.ending import endings
from saguaro.chat.formats import FORMATS, GEMMA, GRANITE, HARMONY, HERMES, LFM, LLAMA, MISTRAL, PLAIN, QWEN_XML
from saguaro.chat.reading import Reading
from saguaro.chat.tools import Tool
from tests.chat.test_parser import however_cut, parsed, text, thought
from tests.fuzzing import fuzz, fuzzer

PROPERTIES = {
    "port": {"type": "string"},
    "days": {"type": "integer"},
    "exact": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
    "boat": {"$ref": "#/$defs/boat"},
    "depths": {"type": "array", "items": {"type": "number"}},
    "unit": {"enum": ["feet", "2"]},
}
BOAT = {"type": "object", "properties": {"crew": {"type": "integer"}, "call": {"type": "string"}}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "$defs": {"boat": BOAT}}
TOOLS = {"tide": Tool.read({"name": "tide", "parameters": SCHEMA})}
ARGUMENTS = {"port": "Cork", "days": 2}
TIDE = ("tide", json.dumps(ARGUMENTS))
JSON = json.dumps({"name": "tide", "arguments": ARGUMENTS})
EVERY = [PLAIN, *FORMATS]
each_format = pytest.mark.parametrize("own", EVERY, ids=lambda own: own.sign)


def xml(body, end="</function>\n</tool_call>"):
    return f"<tool_call>\n<function=tide>\n{body}{end}"


def gemma(body):
    return f"<|tool_call>call:tide{body}<tool_call|>".replace("~", '<|"|>')


def tagged(arguments):
    return f'<tool_call>{{"name": "tide", "arguments": {arguments}}}</tool_call>'


PORT, DAYS = "<parameter=port>\nCork\n", "<parameter=days>\n2\n"
CLOSE = "</parameter>\n"
# fmt: off
SLIPS = [
    (QWEN_XML, xml(PORT + DAYS + CLOSE)),
    (QWEN_XML, xml(PORT + DAYS)),
    (QWEN_XML, xml("<parameter=port>" + PORT + "</parameter>" + CLOSE + DAYS + CLOSE + CLOSE)),
    (QWEN_XML, xml(PORT + CLOSE + DAYS + CLOSE, "</tool_call>")),
    (QWEN_XML, xml(PORT + CLOSE + DAYS + CLOSE) + "</tool_call>"),
    (QWEN_XML, xml("<parameter=port>Cork<parameter=days>2")),
    (QWEN_XML, xml('<parameter name="port">Cork</parameter><parameter="days">"2"</parameter>')),
    (QWEN_XML, xml(PORT + CLOSE + DAYS + CLOSE + "<parameter=depths>\nNone\n</parameter>\n")),
    (QWEN_XML, xml(json.dumps(ARGUMENTS))),
    (HERMES, f"```json\n{JSON}\n```"),
    (HERMES, f"```\n[{JSON}]\n```\n"),
    (HERMES, f"```xml\n<tool_call>\n{JSON}\n</tool_call>\n```"),
    (HERMES, f"<tool_call>\n```json\n{JSON}\n```\n</tool_call>"),
    (HERMES, f"<tool_call>\n<tool_call>\n{JSON}}}\n</tool_call>"),
    (HERMES, f"{JSON}\n</tool_call>"),
    (HERMES, f"<tool_call>{JSON[:-2]}</tool_call>"),
    (HERMES, f"<tool_call>{JSON.replace(',', '')}</tool_call>"),
    (HERMES, f'<tool_call>{{"type": "function", "function": {JSON}}}</tool_call>'),
    (HERMES, '<tool_call>{"name": "functions.tide", "port": "Cork", "days": "2"}</tool_call>'),
    (HERMES, '<tool_call>{"args": {"port": "Cork", "days": "2"}, "tool": "tide", "why": 1}</tool_call>'),
    (HERMES, '<tool_call>tide(port="Cork", days=2)</tool_call>'),
    (HERMES, tagged('{port: Cork, days: 2, depths: null,}')),
    (HERMES, tagged(json.dumps('{"port": ["Cork"], "days": "2"}'))),
    (GEMMA, gemma("{port:Cork,days:~2~}")),
    (GEMMA, gemma("{port:~Cork~,days:2")),
    (GEMMA, gemma('(port="Cork", days=2)')),
    (GEMMA, 'call:tide{port:"Cork",days:2}<tool_call|>'),
    (LFM, "[tide('Cork', days=2)]"),
    (LFM, '<|tool_call_start|>[tide(port="Cork" days=2)<|tool_call_end|>'),
    (LFM, '<|tool_call_start|>tide({"port": "Cork", "days": 2})<|tool_call_end|>'),
    (MISTRAL, 'tide[ARGS]{"port": "Cork", "days": 2}'),
    (HARMONY, '<|channel|>commentary to=tide <|constrain|> json<|message|>{"port": "Cork", "days": 2}'),
    (HARMONY, '<|channel|>analysis to=functions.tide<|channel|>commentary code<|message|>{"port":"Cork","days":2}'),
]
OTHERS = [
    (HERMES, f"Sure.\n{JSON}\n</tool_call>", [text("Sure."), TIDE]),
    (HERMES, f"<think>Draft <tool_call>{JSON}</tool_call> No.</think>Yes",
     [thought(f"Draft <tool_call>{JSON}</tool_call> No."), text("Yes")]),
    (HERMES, f"<think>Hm.\n<tool_call>{JSON}</tool_call>\n</think>\n", [thought("Hm."), TIDE]),
    (HERMES, "</think>\n\nYes.</tool_call>", [text("Yes.")]),
    (HERMES, "So.\n<think>Hm.</think>Yes.", [text("So.\n"), thought("Hm."), text("Yes.")]),
    (HERMES, "<tool_call>\nI cannot.\n</tool_call>", [text("I cannot.")]),
    (HERMES, tagged('{"port": "the "old" one", "boat": {"call": 1.10}}'),
     [("tide", '{"port": "the \\"old\\" one", "boat": {"call": "1.10"}}')]),
    (LFM, "<|tool_call_start|>[tide(port='St John's')]", [("tide", '{"port": "St John\'s"}')]),
    (LFM, "<|tool_call_start|>[tide(port='Cork, unit='feet')]",
     [("broken", '{"port": "Cork, unit=\'feet'), text("[tide(port='Cork, unit='feet')]")]),
    (GEMMA, gemma("{port:~Cork,unit:~feet~}"), [("tide", '{"port": "Cork", "unit": "feet"}')]),
    (QWEN_XML, xml("<parameter=port>\na\n<parameter=x>\n</function>\n</tool_call>\nb\n" + CLOSE),
     [("tide", '{"port": "a\\n<parameter=x>\\n</function>\\n</tool_call>\\nb"}')]),
    (QWEN_XML, xml(PORT + DAYS) + "\nDone.", [TIDE, text("Done.")]),
    (GRANITE, "<think>Hm.</think><response>Yes.</response>", [thought("Hm."), text("Yes.")]),
    (HARMONY, "<|channel|>analysis<|message|>Hm.<|start|>assistant<|channel|>final json<|message|>{}",
     [thought("Hm."), text("{}")]),
]
# What only talks about a mark or a call.
PROSE = [
    "Put it in a <tool_call> tag, and close with </think>.",
    'Use `</tool_call>`, or "a</think>b".',
    'So:\n```\n<tool_call>\n{"name": "example", "arguments": {}}\n</tool_call>\n```',
    f"```json\n{JSON}\n```\nThat is how it looks.",
    '```json\n{"name": "Ann", "parameters": {}}\n```',
    '```python\ntide(port="Cork")\n```',
    "[1] tide(s) turn",
    'One:\n{"a": 1}',
]
# fmt: on


@pytest.mark.parametrize(("own", "reply", "expected"), [*((own, reply, [TIDE]) for own, reply in SLIPS), *OTHERS])
def test_what_is_slightly_off_is_read(own, reply, expected):
    reading = Reading(own, TOOLS)
    assert parsed([reply], reading) == parsed([*reply, ""], reading) == expected


@pytest.mark.parametrize("reply", PROSE)
def test_an_answer_about_marks_and_calls_stays_as_it_is(reply):
    assert however_cut(reply, Reading(HERMES, TOOLS)) == [text(reply)]


def test_an_answer_under_a_grammar_loses_nothing():
    reply = "a</think>b<tool_call>c</tool_call>"
    assert parsed([reply], Reading(HERMES, TOOLS, bare_calls=False)) == [text(reply)]


@pytest.mark.parametrize("own", [own for own in EVERY if own.opening], ids=lambda own: own.sign)
def test_a_call_ends_reasoning_that_was_never_closed(own):
    reply = "Hm." + own.write("tide", ARGUMENTS)
    assert parsed([*reply, ""], Reading(own, TOOLS, own.thinking)) == [thought("Hm."), TIDE]


@each_format
def test_a_call_of_a_tool_that_is_not_offered_is_a_call_and_of_one_that_is_withheld_is_not(own):
    reply = own.write("tides", ARGUMENTS)
    assert parsed([reply], Reading(own, TOOLS)) == [("tides", TIDE[1])]
    assert [kind for kind, _ in parsed([reply], Reading(own, TOOLS, withheld=frozenset({"tides"})))] == ["text"]


@pytest.mark.parametrize(("own", "reply"), [*SLIPS, (HERMES, "<think>Hm." + HERMES.write("tide", ARGUMENTS) * 2)])
def test_a_reply_that_is_ended_after_one_call_still_has_it(own, reply):
    reading = Reading(own, TOOLS, one_call=True)
    _, ending = endings(reading, [], keep_stop=False)
    for length in range(len(reply) + 1):
        settled = ending.settled
        if cut := ending.find(reply[:length], last=length == len(reply)):
            break
    assert cut[0] >= settled and parsed([reply[: cut[0]]], reading)[-1] == TIDE


# For each argument: its right value, and the ways in which models write it.
WRITTEN = {
    "port": ("7", ["7", 7]),
    "days": (2, [2, "2", " 2", [2]]),
    "exact": (True, [True, "true", "True", 1]),
    "boat": (
        {"crew": 3, "call": "9"},
        [{"crew": "3", "call": 9}, '{"crew": 3, "call": "9"}', "{'crew': '3', 'call': 9}"],
    ),
    "depths": ([1.5], [[1.5], ["1.5"], "[1.5]", 1.5]),
    "unit": ("2", ["2", 2]),
}


@each_format
def test_arguments_get_the_types_of_their_schema(own):
    rng = random.Random(0)
    for _ in range(20):
        keys = rng.sample(list(WRITTEN), 3)
        reply = own.write("tide", {key: rng.choice(WRITTEN[key][1]) for key in keys})
        [(_, arguments)] = parsed([reply], Reading(own, TOOLS))
        jsonschema.validate(json.loads(arguments), SCHEMA)
        assert json.loads(arguments) == {key: WRITTEN[key][0] for key in keys}, reply


def test_a_schema_that_refers_to_itself_is_followed_only_as_far_as_the_value():
    tool = Tool.read({"name": "tide", "parameters": {"properties": {"a": {"items": {"$ref": "#/properties/a"}}}}})
    assert parsed([tagged('{"a": [1, "[[]]"]}')], Reading(HERMES, {"tide": tool})) == [("tide", '{"a": [1, [[]]]}')]


def damaged(rng, own):
    """One or two of a call's marks, brackets or words are left out, doubled or swapped, or the reply is cut."""
    reply = rng.choice(["", "Sure.\n", own.write_thinking("Hm."), own.thinking.opening + "Hm."])
    reply = reply.replace("Sure.\n", "") if own.framing or own is LLAMA else reply
    pieces = re.findall(r"<[^<>\s]+>|\[[A-Z_]+\]|\w+|.", own.write("tide", ARGUMENTS), re.DOTALL)
    for _ in range(rng.randint(1, 2)):
        at = rng.randrange(len(pieces))
        pieces[at : at + 2] = rng.choice(
            [pieces[at + 1 : at + 2], [pieces[at], *pieces[at : at + 2]], pieces[at : at + 2][::-1]]
        )
    return reply + "".join(pieces[: rng.choice([None, None, None, rng.randrange(len(pieces))])])


@fuzzer
def test_fuzzed_damage_brings_no_mark_into_the_answer():
    def trial(rng):
        own = rng.choice(EVERY)
        reply, reading = damaged(rng, own), Reading(own, TOOLS)
        blocks = parsed([reply], reading)
        assert blocks == parsed([*reply, ""], reading), reply
        for kind, content in blocks:
            if kind == "text":
                assert not any(mark in content for mark in reading.stray_marks), (reply, blocks)
        return TIDE in blocks

    results = fuzz(trial, 500)
    assert results[True] > results.total() / 8
