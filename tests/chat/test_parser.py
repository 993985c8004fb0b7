"""Each format's output, cut at every position."""

import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pydantic_core import from_json

from saguaro.chat import formats
from saguaro.chat.formats import FORMATS, GEMMA, HARMONY, HERMES, LFM, LLAMA, MISTRAL, PLAIN, QWEN_XML
from saguaro.chat.parser import ReplyParser
from saguaro.chat.reading import Reading
from saguaro.chat.tools import Tool
from tests.fuzzing import fuzz, fuzzer

TYPES = {"s": {"type": "string"}, "n": {"type": "integer"}, "o": {"anyOf": [{"type": "object"}, {"type": "null"}]}}
TOOLS = {name: Tool.read({"name": name, "parameters": {"properties": TYPES}}) for name in ("tide", "get-time")}
CALL = '{"name": "tide", "arguments": {"s": "</tool_call> é"}}'
TIDE = ("tide", '{"s": "</tool_call> é"}')
XML = "<tool_call>\n<function=tide>\n{}</function>\n</tool_call>"


def parsed(pieces, reading):
    """What a listener to the events hears. It must be what the blocks hold."""
    parser, heard = ReplyParser(reading), []
    for index, piece in enumerate(pieces, 1):
        for step, block, text in parser.feed(piece, index == len(pieces)):
            if step == "open":
                heard.append([block.name or block.kind, ""])
            heard[block.index][1] += text
            if step == "close" and block.is_broken:
                heard[block.index][0] = "broken"
    assert [text for _, text in heard] == [block.text for block in parser.blocks]
    return list(map(tuple, heard))


def however_cut(text, reading):
    whole = parsed([text], reading)
    for pieces in ([*text, ""], *([text[:cut], text[cut:]] for cut in range(len(text) + 1))):
        assert parsed(pieces, reading) == whole, pieces
    return whole


def text(content):
    return "text", content


def thought(content):
    return "reasoning", content


# fmt: off
CASES = [
    (PLAIN, " a <think> b <|end|> [x \n", [text(" a <think> b <|end|> [x \n")]),
    (PLAIN, "\n<think>\n x </thin y\n\n</think>\n\n\n  z ", [thought(" x </thin y\n"), text("\n  z ")]),
    (PLAIN, "<think>cut off", [thought("cut off")]),
    (HERMES, f"a <b\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>\n", [text("a <b"), TIDE, TIDE]),
    (HERMES, f"a <tool_call>{CALL}</tool_call> then \n", [text("a "), TIDE, text(" then \n")]),
    (HERMES, f"<think><tool_call>{CALL}</think><tool_call>{CALL}", [thought(f"<tool_call>{CALL}"), TIDE]),
    (HERMES, f"<tool_call>[{CALL}, {CALL}]</tool_call>", [TIDE, TIDE]),
    (HERMES, '<tool_call>{"arguments": {"n":1}, "name": "tide"}</tool_call>', [("tide", '{"n": 1}')]),
    (HERMES, '<tool_call>{"name": "tide", "arguments": {"s": "a\nb\\d\\ud83c\\udf35\\ud800"}</tool_call>',
     [("tide", '{"s": "a\\nb\\\\d🌵\\\\ud800"}')]),
    (HERMES, "a\n<tool_call>{oops}</tool_call>", [text("a\n{oops}")]),
    (HERMES, '<tool_call>{"name": "other"}</tool_call>', [("other", "{}")]),
    (HERMES, '<tool_call>{"name": "tide", "arguments": {"n": NaN}}</tool_call>',
     [("broken", '{"n": '), text('{"name": "tide", "arguments": {"n": NaN}}')]),
    (LLAMA, '<|python_tag|>{"name": "tide", "parameters": "{}"}; {"name": "get-time"}',
     [("tide", "{}"), ("get-time", "{}")]),
    (LLAMA, ' {"name": "Ann", "parameters": {}} ', [text(' {"name": "Ann", "parameters": {}} ')]),
    (LLAMA, '{"name": "tide", "height": 3}', [text('{"name": "tide", "height": 3}')]),
    (QWEN_XML, "Sure.\n\n" + XML.format("<parameter=s>\n  007\n\n</parameter>\n<parameter=n>\n7\n</parameter>\n"),
     [text("Sure."), ("tide", '{"s": "  007\\n", "n": 7}')]),
    (QWEN_XML, XML.format("<parameter=s>\ntrue\n</parameter>\n<parameter=o>\n{'a': True}\n</parameter>\n"),
     [("tide", '{"s": "true", "o": {"a": true}}')]),
    (QWEN_XML, "<function=get-time>\n</function>\n</tool_call>", [("get-time", "{}")]),
    (QWEN_XML, "<tool_call>\n<function=tide>\n<parameter=s>\nab",
     [("broken", '{"s": "ab'), text("tide \ns \nab")]),
    (GEMMA, '<|channel>thought\nHm.\n<channel|><|tool_call>call:get-time{o:{k:[true,None]},s:<|"|>a\\n"<|"|>}'
     "<tool_call|>", [thought("Hm."), ("get-time", '{"o": {"k": [true, null]}, "s": "a\\\\n\\""}')]),
    (HARMONY, "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|> Yes.",
     [thought("Hm."), text(" Yes.")]),
    (HARMONY, "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary to=functions.tide"
     ' <|constrain|>json<|message|>{"n":1}', [text("Wait."), ("tide", '{"n": 1}')]),
    (HARMONY, " to=functions.get-time<|channel|>commentary json<|message|>{}<|call|>", [("get-time", "{}")]),
    (LFM, "<|tool_call_start|>[tide(s='a\\'), b', o={\"k\": (1, None)}), get-time()]<|tool_call_end|>On it.",
     [("tide", '{"s": "a\'), b", "o": {"k": [1, null]}}'), ("get-time", "{}"), text("On it.")]),
    (LFM, '<|tool_call_start|>[tide("Oslo")]', [("tide", '{"s": "Oslo"}')]),
    (MISTRAL, '[TOOL_CALLS][{"name": "tide", "arguments": {}}]', [("tide", "{}")]),
    (PLAIN, "[TOOL_CALLS]tide[ARGS]{}", [("tide", "{}")]),
    (MISTRAL, '[THINK]Hm.[/THINK]So[TOOL_CALLS]tide[CALL_ID]a12345678[ARGS]{"n": -1}[TOOL_CALLS]get-time[ARGS]{}',
     [thought("Hm."), text("So"), ("tide", '{"n": -1}'), ("get-time", "{}")]),
    (formats.GRANITE, f"<|tool_call|>[{CALL}]", [TIDE]),
]
# fmt: on


@pytest.mark.parametrize(("own", "reply", "expected"), CASES)
def test_what_each_family_writes(own, reply, expected):
    assert however_cut(reply, Reading(own, TOOLS)) == expected


def test_without_tools_a_call_is_text_and_a_prompt_may_open_the_reasoning():
    reply = f"<tool_call>{CALL}</tool_call>"
    reading = Reading(HERMES, open_thinking=HERMES.thinking)
    assert however_cut(f"x\n</think>\n\n{reply}", reading) == [thought("x"), text(reply)]


@pytest.mark.filterwarnings("error")
def test_half_of_a_surrogate_pair_before_another_backslash_is_kept():
    reply = r'<tool_call>{"name": "tide", "arguments": {"s": "\ud83c\d and on"}}</tool_call>'
    assert however_cut(reply, Reading(HERMES, TOOLS)) == [("tide", r'{"s": "\\ud83c\\d and on"}')]


MARKS = sorted({mark for one in FORMATS for marks in one.marks for mark in marks[:2]} | {"</parameter>", '<|"|>'})
STRINGS = st.lists(st.sampled_from([*MARKS, " ", "\n", "\\", '"', "'", "é🌵", "}", "x"]), max_size=5).map("".join)
OBJECTS = st.dictionaries(
    STRINGS, st.none() | st.booleans() | st.floats(-9, 9) | st.lists(STRINGS, max_size=2), max_size=2
)


def can_carry(own, value):
    """A raw string cannot hold its own end together with what follows an argument."""
    if own is GEMMA:
        return not any(part.lstrip().startswith(tuple(",:]}")) for part in value.split('<|"|>')[1:])
    return True


@pytest.mark.parametrize("own", [PLAIN, *FORMATS], ids=lambda own: own.sign)
@settings(max_examples=15, deadline=None)
@given(st.fixed_dictionaries({"s": STRINGS}, optional={"n": st.integers(-99, 99), "o": OBJECTS}))
@example({"s": '  a\n\n</parameter>\n</tool_call><tool_call|><|tool_call_end|><|"|>x<|call|>\n'})
def test_arguments_arrive_unchanged(own, arguments):
    if can_carry(own, arguments["s"]):
        expected = ("tide", json.dumps(arguments, ensure_ascii=False))
        assert however_cut(own.write("tide", arguments), Reading(own, TOOLS)) == [expected]


@pytest.mark.parametrize("own", [PLAIN, *FORMATS], ids=lambda own: own.sign)
def test_a_call_that_is_cut_short_is_never_whole_and_its_text_is_kept_without_the_marks(own):
    arguments = {"s": "a b", "n": 12}
    reply = own.write("tide", arguments)
    for end in range(1, len(reply)):
        blocks = dict(parsed([reply[:end]], Reading(own, TOOLS)))
        if "tide" in blocks:
            assert json.loads(blocks["tide"]) == arguments
        else:
            kept = blocks.get("text", "")
            assert not any(mark in kept for mark in own.inner_marks) or end < len(own.opening)
            assert all(word in kept for word in ("tide", "a b", "12") if word in reply[:end])


REPLIES = [reply for _, reply, _ in CASES]
SCRAPS = ["[" * 60, "\\u12", "\\ud83c", "\\U0011ffff", "\\x0", "1e999", "9" * 5000, "\0", "\x85", "٣", "'''", *MARKS]


def spliced(rng):
    """A reply with parts of others put in. Now and then a part repeats, as when a model is stuck."""
    reply = rng.choice(REPLIES)
    for _ in range(rng.randrange(4)):
        other = rng.choice(REPLIES)
        part = other[rng.randrange(len(other)) :][: rng.choice([1, 3, 99])]
        part = rng.choices([part, rng.choice(SCRAPS), part * (5000 // len(part))], [75, 24, 1])[0]
        at = rng.randrange(len(reply) + 1)
        reply = reply[:at] + part + reply[at + rng.randrange(4) :]
    return reply


def any_reading(rng):
    own = rng.choice([PLAIN, *FORMATS])
    unusual = [{"open_thinking": own.thinking}, {"continues": True}, {"bare_calls": False}, {"tools": {}}]
    return Reading(own, **{"tools": TOOLS} | (rng.choice(unusual) if rng.random() < 0.2 else {}))


@fuzzer
def test_fuzzed_replies():
    def trial(rng):
        reply, reading = spliced(rng), any_reading(rng)
        cuts = sorted(rng.randrange(len(reply) + 1) for _ in range(9))
        blocks = parsed([reply[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)], reading)
        assert blocks == parsed([reply], reading), reply
        for name, content in blocks:
            encoded = content.encode()  # half of a surrogate pair could not be sent
            if name not in ("text", "reasoning"):
                assert isinstance(from_json(encoded, allow_partial=name == "broken"), dict), reply
        return frozenset(name for name, _ in blocks)

    assert frozenset.union(*fuzz(trial, 1500)) >= {"text", "reasoning", "broken", *TOOLS}
