"""Compiling a grammar can end only the sandbox's child, and then only that grammar is refused."""

import json
import threading
from types import SimpleNamespace

import psutil
import pytest

from saguaro import LLM, SaguaroError, SamplingParams, cancellation
from saguaro.chat.grammar import reply_grammar
from saguaro.chat.template import Chat
from saguaro.grammars import compiler as grammar
from saguaro.grammars import sandbox
from saguaro.grammars.schemas import as_lark, enforceable
from saguaro.grammars.thread import GrammarThread
from saguaro.sampling.state import ResolvedSamplingParams
from saguaro.speculation.config import TreeConfig
from saguaro.speculation.messages import Open
from saguaro.transport.protocol import SpeculatorEnd
from tests import tiny
from tests.fuzzing import fuzz, fuzzer
from tests.grammars import costly

DEEP, LARGE = "nested too deeply", "compiling it takes more than"


def follow(llm, wanted, **params):
    return llm.generate("a", SamplingParams(seed=1, max_tokens=8, structured_outputs=wanted, **params))[0].outputs[0]


def wide_object(optional, required):
    names = [f"p{index}" for index in range(optional + required)]
    return {"type": "object", "properties": {name: {} for name in names}, "required": names[:required]}


@pytest.mark.parametrize(
    ("wanted", "cause"),
    [
        (costly.chained_objects(1000), DEEP),
        (costly.chained_all_ofs(2000), DEEP),
        (costly.chained_rules(40_000), f"{DEEP}|{LARGE}"),
        (costly.chained_gbnf_rules(4000), "recursion|" + LARGE),
        (costly.inside_lark(costly.chained_objects(2000)), DEEP),
        (costly.doubling_objects(22), LARGE),
    ],
    ids=["objects", "allOfs", "rules", "GBNF", "inside Lark", "doubling"],
)
def test_a_costly_grammar_is_refused_and_the_next_is_followed(plain, wanted, cause):
    with pytest.raises(SaguaroError, match=cause):
        follow(plain, wanted)
    word = f"w{len(json.dumps(wanted))}"
    assert follow(plain, {"choice": [word]}).text == word


def test_a_schema_that_is_not_strict_has_the_same_bounds():
    with pytest.raises(SaguaroError, match=DEEP):
        enforceable(costly.chained_objects(2000)["json"])


def test_the_tools_of_one_request_share_the_bounds(plain):
    """Each of these is well within them."""
    schemas = [costly.doubling_objects(13)["json"] | {"title": str(index)} for index in range(300)]
    assert "$defs" in enforceable(schemas[0])
    tools = [{"type": "function", "function": {"name": f"f{one['title']}", "parameters": one}} for one in schemas]
    chat = Chat([{"role": "user", "content": "a"}], tools=tools, must_call=True)
    rendered = plain._parts.input_processor.template.render(chat, None)
    with pytest.raises(SaguaroError, match="compiling it takes more than"):  # of time or of memory
        reply_grammar(rendered, None, True, {})


def test_deep_and_wide_schemas_within_the_bounds_are_followed(speculative):
    assert follow(speculative, costly.chained_objects(400)).text.startswith("{")
    assert follow(speculative, {"json": wide_object(1001, 1100)}).text.startswith('{"p0"')


def test_a_speculator_on_another_host_tries_a_grammar_itself():
    message = Open(
        0, [1], [], ResolvedSamplingParams(grammar=as_lark(costly.chained_objects(2000))), TreeConfig.chain(1)
    )
    with pytest.raises(SaguaroError, match=f"protocol error: .*{DEEP}"):
        SpeculatorEnd(SimpleNamespace(receive=lambda timeout_s: message), tiny.VOCAB).receive(0)


def test_the_samples_of_a_request_share_a_bound_on_memory(plain, monkeypatch):
    monkeypatch.setattr(grammar, "MAX_REQUEST_BYTES", 128 << 20)
    sandbox.sandbox.close()  # a new child has no earlier peak
    wanted = {"json": wide_object(900, 1100)}
    assert follow(plain, wanted).text.startswith("{")
    with pytest.raises(SaguaroError, match="n can be at most"):
        follow(plain, wanted, n=128)


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"$ref": "#/$defs/Adress"}, "Adress"),
        ({"$ref": "$defs/Address"}, "defs/Address"),
        ({"type": "strng"}, "strng"),
        ({"type": "object", "required": "name"}, "required"),
        ({"type": "string", "pattern": "(unsupported"}, "regex"),
    ],
)
def test_a_wrong_schema_is_refused_even_if_it_is_not_strict(wrong, cause):
    looking_ahead = {"type": "string", "pattern": "(?=a)"}
    properties = {"code": looking_ahead, "home": wrong}
    with pytest.raises(SaguaroError, match=cause):
        enforceable({"type": "object", "properties": properties, "$defs": {"Address": {"type": "string"}}})


def test_only_what_is_unsupported_is_passed_over():
    code = {"type": "string", "maxLength": 3}
    schema = {"type": "object", "properties": {"code": {**code, "pattern": "(?=a)"}}, "required": ["code"]}
    assert enforceable(schema)["properties"] == {"code": code}
    assert enforceable({**schema, "patternProperties": {"(?!x)": {}}})["required"] == ["code"]
    assert enforceable({"type": "object", "patternProperties": {"a": {}, "ab": {}}}) == {"type": "object"}


def test_an_answer_is_asked_for_once_and_only_so_many_are_kept(monkeypatch):
    own, asked, ask = sandbox.Sandbox(), [], sandbox._Child.ask
    monkeypatch.setattr(sandbox._Child, "ask", lambda child, question: asked.append(1) or ask(child, question))
    monkeypatch.setattr(sandbox, "MAX_CACHED_BYTES", 500)
    for letter in "abbca":
        own.run("compile", f'start: "{letter}"')
    own.close()
    assert len(asked) == 4


def test_a_child_that_is_killed_from_outside_costs_no_request(monkeypatch):
    own = sandbox.Sandbox()
    own.warm_up()
    [child] = own._idle
    child._process.kill()
    monkeypatch.setattr(own, "_take_child", iter([child, type(child)()]).__next__)
    assert "start" in own.run("gbnf_to_lark", 'root ::= "a"').result
    own.close()


def test_a_child_ends_with_its_request_and_with_its_engine(target):
    def children():
        return [one for one in psutil.Process().children() if "sandbox_process" in " ".join(one.cmdline())]

    def abandoned_meanwhile():
        event = threading.Event()
        cancellation.abandoned.set(event)
        threading.Timer(0.05, event.set).start()
        sandbox.sandbox.run("compile", as_lark(costly.doubling_objects(30)))

    with LLM(target) as llm:
        follow(llm, {"choice": ["a child"]})
        assert children()
    assert not children()
    with pytest.raises(cancellation.Cancelled):
        GrammarThread().submit(abandoned_meanwhile).result()
    assert not children()


@fuzzer
def test_fuzzed_grammars_are_followed_or_refused(target, draft):
    def trial(rng):
        wanted = costly.random_structure(rng)
        try:
            if "json" in wanted and rng.random() < 0.3:
                wanted = {"json": enforceable(wanted["json"])}
            return follow(llm, wanted).finish_reason
        except SaguaroError as error:
            return str(error)[:70]

    with LLM(target, draft, mode="sd", lookahead=3) as llm:
        # Each thread's thread has a heap of its own, which counts even where it is not touched.
        results = fuzz(trial, 25, max_bytes=1400 << 20)
    assert results["stop"] + results["length"] >= 5
