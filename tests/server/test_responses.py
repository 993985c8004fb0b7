"""Whatever OpenAI's Responses API accepts reaches the model with its meaning."""

import base64
import json
import random

import openai
import pytest
from openai.types import responses

from saguaro.codec import limits
from tests.server.samples import kinds, sample

COUNT = "/v1/responses/input_tokens"
HELLO = {"role": "user", "content": "Hello"}
CALL = {"type": "function_call", "call_id": "a", "name": "view", "arguments": "{}"}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,PIXELS"}


def calling(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def test_every_item_of_the_clients_types_is_accepted(served, rendered):
    choose = random.Random(0).choice
    items = kinds(responses.ResponseInputItemParam)
    assert len(items) > 30
    for kind in items:
        for is_full in (False, True, True):
            item = sample(kind, choose, is_full)
            history = [HELLO, item, {"role": "assistant", "content": "Yes."}, HELLO]
            response = served.http.post(COUNT, json={"input": history})
            assert response.status_code == 200 or "they need images" in response.text, (item, response.text)


def test_every_tool_of_the_clients_types_is_repeated_or_refused(served):
    for kind in kinds(responses.ToolParam):
        tool = sample(kind, random.Random(0).choice, is_full=False)
        reply = served.http.post("/v1/responses", json={"input": "a", "tools": [tool], "max_output_tokens": 1}).json()
        if tool["type"].startswith("computer"):
            assert "are not supported" in reply["error"]["message"]
        else:
            assert reply["tools"] == [tool]


@pytest.mark.parametrize(
    "later",
    [
        [CALL, {"type": "function_call_output", "call_id": "a", "output": [IMAGE]}],
        [CALL, {"type": "custom_tool_call_output", "call_id": "a", "output": [IMAGE]}],
        [CALL, {"type": "function_call_output", "call_id": "a", "output": ""}, {"role": "user", "content": [IMAGE]}],
        [{"role": "user", "content": [IMAGE]}, {"role": "assistant", "content": "No."}, HELLO],
    ],
)
def test_an_image_in_the_history_becomes_a_note(rendered, later):
    prompt = rendered(COUNT, input=[HELLO, *later])
    assert "image here is left out" in prompt and "PIXELS" not in prompt


def test_a_question_about_an_image_is_refused_and_a_text_file_is_read(served, rendered):
    response = served.http.post(COUNT, json={"input": [{"role": "user", "content": [IMAGE]}]})
    assert "cannot see images" in response.text
    data = "data:text/csv;base64," + base64.b64encode("Cork,6é".encode()).decode()
    file = {"type": "input_file", "filename": "tides.csv", "file_data": data}
    assert "tides.csv\nCork,6é" in rendered(COUNT, input=[{"role": "user", "content": [file]}])


def test_what_the_provider_ran_is_a_call_and_its_result(rendered):
    search = {"type": "web_search_call", "id": "w", "status": "completed", "action": {"type": "search", "query": "Q"}}
    mcp = {"type": "mcp_call", "id": "m", "name": "tide", "server_label": "s", "arguments": '{"a": 1}', "output": "SIX"}
    drawn = {"type": "image_generation_call", "id": "i", "result": "PIXELS", "status": "completed"}
    prompt = rendered(COUNT, input=[HELLO, search, mcp, drawn, HELLO])
    assert calling("web_search", {"action": search["action"]}) in prompt
    assert prompt.index(calling("tide", {"a": 1})) < prompt.index("SIX") and "PIXELS" not in prompt


@pytest.mark.parametrize(
    ("tool", "arguments", "output"),
    [
        ({"type": "shell"}, {"commands": ["ls"]}, {"output": [{"stdout": "DONE", "stderr": ""}]}),
        ({"type": "local_shell"}, {"command": ["ls"]}, {"output": "DONE"}),
        ({"type": "apply_patch"}, {"type": "delete_file", "path": "ls"}, {"status": "failed", "output": "DONE"}),
        ({"type": "tool_search", "execution": "client"}, {"query": "ls"}, {"tools": [{"name": "DONE"}]}),
    ],
)
def test_a_built_in_tool_that_the_client_runs_goes_there_and_back(
    client, says, prompts, rendered, tool, arguments, output
):
    name = tool["type"]
    says(calling(name, arguments))
    reply = client.responses.create(model="tiny", input="Hello", tools=[tool])
    [call] = responses.Response.model_validate(reply.to_dict()).output
    assert call.type == f"{name}_call" and f'"name": "{name}"' in prompts[0]
    result = {"type": "tool_search_output" if name == "tool_search" else f"{name}_call_output", "call_id": call.call_id}
    before, _, after = rendered(COUNT, input=[HELLO, call.to_dict(), result | output]).partition("[tool]")
    assert '"ls"' in before and "DONE" in after


def test_a_reference_stands_for_an_earlier_output(client, says, prompts, monkeypatch):
    says("<think>\nHm.\n</think>\n\nAt six.")

    def prompt_after(**request):
        output = client.responses.create(model="tiny", input="Hello", **request).output
        references = [{"type": "item_reference", "id": output[0].id}, {"id": output[1].id}]
        client.responses.create(model="tiny", input=[HELLO, *references, HELLO])
        return prompts[-1]

    assert "[assistant]<think>\nHm.\n</think>\n\nAt six.</s>" in prompt_after()
    unstored = prompt_after(store=False)
    assert "At six." not in unstored and "left out" in unstored
    monkeypatch.setattr(limits, "STORED_BYTES", 10)
    assert prompt_after() == unstored


@pytest.mark.parametrize("stream", [False, True])
def test_the_response_repeats_its_request(client, stream):
    request = {
        "instructions": "Be brief.",
        "metadata": {"run": "7"},
        "tools": [{"type": "function", "name": "f", "parameters": {"type": "object"}, "strict": False}],
        "tool_choice": {"type": "function", "name": "f"},
        "text": {"format": {"type": "json_schema", "name": "x", "schema": {"const": 1}}},
        "temperature": 0.5,
        "max_output_tokens": 2,
    }
    reply = client.responses.create(model="tiny", input="Hello", stream=stream, **request)
    for response in [event.response for event in reply if hasattr(event, "response")] if stream else [reply]:
        repeated = responses.Response.model_validate(response.to_dict()).to_dict()
        assert {name: repeated[name] for name in request} == request


def test_what_cannot_be_repeated_in_json_is_refused(served):
    response = served.http.post("/v1/responses", content='{"input": "a", "metadata": {"a": 1e999}}')
    assert (response.status_code, "infinite" in response.text) == (400, True)


def test_input_is_optional_and_its_tokens_can_be_counted(client):
    reply = client.responses.create(model="tiny", instructions="Greet me.", max_output_tokens=1)
    counted = client.responses.input_tokens.count(model="tiny", instructions="Greet me.")
    assert (counted.object, counted.input_tokens) == ("response.input_tokens", reply.usage.input_tokens)
    with pytest.raises(openai.BadRequestError, match="give input or instructions"):
        client.responses.create(model="tiny")


def test_settings_in_the_history_and_verbosity_are_obeyed(client, rendered):
    form = {"format": {"type": "json_schema", "name": "x", "schema": {"const": [7]}}}
    update = {"type": "configuration_update", "reasoning": {"effort": "none"}, "text": form}
    assert rendered(COUNT, input=[update, HELLO], reasoning={"effort": "high"}).endswith("</think>\n\n")
    assert client.responses.create(model="tiny", input=[update, HELLO]).output_text == "[7]"
    assert "brief" in rendered(COUNT, input="Hello", text={"verbosity": "low"})


def test_warming_the_cache_gives_no_output(client):
    request = {"model": "tiny", "input": "Warm it up. " * 9, "prompt_cache_options": {"prewarm": True}}
    first, second = (client.responses.create(**request) for _ in range(2))
    assert (first.status, first.output, first.usage.output_tokens) == ("completed", [], 0)
    assert second.usage.input_tokens_details.cached_tokens > 64


def test_a_call_of_a_tool_that_was_not_offered_reaches_the_client(client, says, prompts):
    says(calling("tides", {}))
    [call] = client.responses.create(model="tiny", input="Hello", tools=[{"type": "function", "name": "tide"}]).output
    assert (call.type, call.name) == ("function_call", "tides")


def test_a_custom_tools_regex_is_enforced(client):
    tool = {"type": "custom", "name": "when", "format": {"type": "grammar", "syntax": "regex", "definition": "6|7:30"}}
    reply = client.responses.create(model="tiny", input="Hello", tools=[tool], tool_choice="required", temperature=0)
    assert reply.output and all(call.input in ("6", "7:30") for call in reply.output)
