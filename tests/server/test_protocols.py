"""The four protocols of chat, through their official clients."""

import json
import threading

import anthropic
import ollama
import openai
import pytest

from saguaro import SamplingParams
from saguaro.codec import limits
from tests.server.protocols import Messages, Ollama

HELLO = [{"role": "user", "content": "Hello"}]
PLACE = {"type": "object", "required": ["port"], "properties": {"port": {"type": "string"}}}
TIDE = {"name": "tide", "description": "The tide.", "parameters": PLACE}
CALLS = (
    '<think>\nHm.\n</think>\n\nOne moment.\n<tool_call>\n{"name": "tide", "arguments": {"port": " A\\n"}}\n</tool_call>'
)
CALLS += '\n<tool_call>\n{"name": "tide", "arguments": {"port": "</tool_call>"}}\n</tool_call>'


@pytest.mark.parametrize("stream", [False, True])
def test_greedy_text_is_the_librarys(protocol, plain, stream):
    [expected] = plain.chat(HELLO, SamplingParams(temperature=0, max_tokens=40))
    heard = protocol.ask(HELLO, stream, max_tokens=40)
    assert heard.said == (expected.outputs[0].text, "", [], True, len(expected.prompt_token_ids), 40)


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_and_a_tool_round_trip(protocol, says, prompts, stream):
    says(CALLS)
    first = protocol.ask(HELLO, stream, [TIDE])
    assert first.said[:4] == (
        "One moment.",
        "Hm.",
        [("tide", {"port": " A\n"}), ("tide", {"port": "</tool_call>"})],
        False,
    )
    says("At noon.")
    second = protocol.ask([*HELLO, *protocol.with_results(first.turn, "noon")], stream, [TIDE])
    assert second.text == "At noon."
    # The second prompt is the first and the model's very words, so all of that is in the cache.
    assert prompts[1] == prompts[0] + CALLS + "</s>" + "[tool]noon</s>" * 2 + "[assistant]"
    assert isinstance(protocol, Ollama) or second.cached_tokens > first.prompt_tokens


def test_reasoning_can_be_switched_off(protocol, prompts):
    protocol.ask(HELLO, max_tokens=1)
    protocol.ask(HELLO, max_tokens=1, think=False)
    assert prompts[1] == prompts[0] + "<think>\n\n</think>\n\n"


@pytest.mark.parametrize("stream", [False, True])
def test_a_schema(protocol, stream):
    schema = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}
    assert json.loads(protocol.ask(HELLO, stream, schema=schema).text) in ({"a": 1}, {"a": 2})


def test_an_overflow_is_worded_as_its_clients_know_it(protocol):
    kind, words = protocol.OVERFLOW
    with pytest.raises(kind, match=words):
        protocol.ask([{"role": "user", "content": "x" * 2000}])


def test_a_streamed_response_that_overflows_fails_as_codex_expects(client):
    *_, last = client.responses.create(model="tiny", input="x" * 2000, stream=True)
    assert (last.type, last.response.error.code) == ("response.failed", "context_length_exceeded")


@pytest.mark.parametrize(
    ("path", "body", "sign"),
    [
        ("/v1/chat/completions", {"messages": HELLO}, ": keep-alive"),
        ("/v1/responses", {"input": "Hello"}, "event: response.in_progress"),
        ("/v1/messages", {"messages": HELLO}, "event: ping"),
        ("/api/chat", {"messages": HELLO}, '"content":""},"done":false'),
    ],
)
def test_a_stream_is_kept_alive_during_a_long_prefill(served, monkeypatch, path, body, sign):
    monkeypatch.setattr(limits, "KEEP_ALIVE_S", 0.01)
    engine, heard = served.parts.engine, threading.Event()
    step = engine.step
    monkeypatch.setattr(engine, "step", lambda: (heard.wait(30), step())[1])
    try:
        with served.http.stream("POST", path, json=body | {"stream": True}) as response:
            signs = (line for line in response.iter_lines() if sign in line)
            assert all(next(signs, None) for _ in range(3))
    finally:
        heard.set()
    served.wait_until_all_is_free()


def test_custom_and_namespaced_tools_as_codex_sends_them(client, says, prompts):
    patch = "  *** Begin\n+x\n"
    tools = [
        {"type": "web_search"},
        {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"}},
        {"type": "namespace", "name": "mcp__sea", "description": "", "tools": [{"type": "function", **TIDE}]},
    ]
    calls = [{"name": "patch", "arguments": {"input": patch}}, {"name": "mcp__sea__tide", "arguments": {"port": "A"}}]
    said = "\n".join(f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls)
    says(said)
    opening = [{"role": "developer", "content": [{"type": "input_text", "text": "Two."}]}, *HELLO]
    request = {"model": "tiny", "instructions": "One.", "tools": tools}
    events = client.responses.create(**request, input=opening, stream=True)
    custom, spaced = (event.item for event in events if event.type == "response.output_item.done")
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", patch)
    assert (spaced.namespace, spaced.name, spaced.arguments) == ("mcp__sea", "tide", '{"port": "A"}')
    assert "[system]One.\n\nTwo." in prompts[0] and "start: X" in prompts[0] and "web_search" not in prompts[0]

    results = [
        {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "done"},
        {"type": "function_call_output", "call_id": spaced.call_id, "output": [{"type": "input_text", "text": "noon"}]},
    ]
    between = {"role": "assistant", "content": "Wait."}
    client.responses.create(**request, input=[*opening, custom, spaced, between, *results])
    assert prompts[1] == f"{prompts[0]}Wait.\n{said}</s>[tool]done</s>[tool]noon</s>[assistant]"


def test_what_needs_a_server_with_a_memory_is_refused_by_name(client):
    with pytest.raises(openai.BadRequestError, match="previous_response_id is not supported"):
        client.responses.create(model="tiny", input="Hello", previous_response_id="resp_1")


def test_claude_codes_requests_keep_the_prefix(served, says, prompts):
    says("Yes.")
    client = Messages(served.url).client
    later = [{"role": "assistant", "content": "Yes."}, {"role": "system", "content": "Mind."}]
    for version, messages in enumerate([HELLO, [*HELLO, *later]]):
        texts = [f"x-anthropic-billing-header: cc_version={version};", "Be brief."]
        request = {"model": "tiny", "messages": messages, "system": [{"type": "text", "text": text} for text in texts]}
        reply = client.beta.messages.create(**request, max_tokens=8000, extra_body={"context_management": {}})
        counted = client.messages.count_tokens(**request).input_tokens
        assert counted == reply.usage.input_tokens + reply.usage.cache_read_input_tokens
    assert prompts[0] == "[system]Be brief.</s>[user]Hello</s>[assistant]"
    assert prompts[1] == f"{prompts[0]}Yes.</s>[user]Mind.</s>[assistant]"


def test_anthropics_stops_prefills_and_errors(served, says, prompts):
    says(" 2, 3")
    client = Messages(served.url).client
    begun = [*HELLO, {"role": "assistant", "content": "1,"}]
    reply = client.messages.create(model="tiny", messages=begun, max_tokens=9, stop_sequences=[","])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (" 2", "stop_sequence", ",")
    assert prompts[0].endswith("[assistant]1,")
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        client.messages.create(model="other", messages=HELLO, max_tokens=9)
    with pytest.raises(anthropic.BadRequestError, match="cannot see images"):
        client.messages.create(model="tiny", messages=[{"role": "user", "content": [{"type": "image"}]}], max_tokens=9)


def test_ollamas_other_routes(served, plain):
    client, options = Ollama(served.url).client, {"temperature": 0, "num_predict": 9, "num_ctx": 4096}
    params = SamplingParams(temperature=0, max_tokens=9)
    assert (
        client.generate("tiny:latest", "Hello", options=options).response
        == plain.chat(HELLO, params)[0].outputs[0].text
    )
    pieces = client.generate("tiny", "Hello", raw=True, stream=True, options=options)
    assert "".join(piece.response for piece in pieces) == plain.generate("Hello", params)[0].outputs[0].text
    assert client.generate("tiny").done_reason == client.chat("tiny").done_reason == "load"
    assert [model.model for model in client.list().models] == ["tiny"]
    shown = client.show("tiny")
    assert shown.capabilities == ["completion", "tools"]
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == 1024
    assert served.http.get("/api/version").json()["version"].replace(".", "").isdigit()
    with pytest.raises(ollama.ResponseError, match="mirostat is not supported"):
        client.generate("tiny", "Hello", options={"mirostat": 1})
