"""Each feature, through the official client."""

import json
import re
from typing import Literal

import openai
import pydantic
import pytest
import torch

from saguaro import SamplingParams
from saguaro.config import Settings
from tests.server.conftest import serving

HELLO = [{"role": "user", "content": "Hello"}]
SEEDED = {"model": "tiny", "seed": 4, "max_tokens": 24}
WEATHER = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "time"}},
]


def whole_and_streamed(client, **request):
    """The two must agree. Returns the whole reply."""
    whole = client.chat.completions.create(**request)
    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        list(stream)
        streamed = stream.current_completion_snapshot

    def essence(choice):
        message, calls = (
            choice.message,
            [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or []],
        )
        return (
            message.role,
            message.content or "",
            getattr(message, "reasoning", ""),
            calls,
            choice.finish_reason,
            choice.logprobs,
        )

    assert list(map(essence, streamed.choices)) == list(map(essence, whole.choices))
    assert streamed.usage.total_tokens == whole.usage.total_tokens
    return whole


def test_chat_is_the_librarys_text(client, plain):
    [expected] = plain.chat(HELLO, SamplingParams(seed=4, max_tokens=24, n=3, top_k=9, repetition_penalty=1.1))
    reply = whole_and_streamed(
        client, messages=HELLO, **SEEDED, n=3, extra_body={"top_k": 9, "repetition_penalty": 1.1}
    )
    assert [choice.message.content for choice in reply.choices] == [output.text for output in expected.outputs]
    assert reply.usage.prompt_tokens == len(expected.prompt_token_ids)
    assert reply.usage.completion_tokens == sum(len(output.token_ids) for output in expected.outputs)
    openai.types.chat.ChatCompletion.model_validate(reply.model_dump())


def test_each_reply_has_its_statistics_and_may_turn_speculation_off(client):
    on, off = (
        client.chat.completions.create(messages=HELLO, **SEEDED, extra_body=more) for more in ({}, {"lookahead": 0})
    )
    assert on.choices[0].message == off.choices[0].message
    figures = on.metrics["speculative_decoding"]
    assert figures["num_accepted_draft_tokens"] > 0 < figures["cache_hits"]
    assert off.metrics["speculative_decoding"]["num_draft_tokens"] == 0
    assert list(client.chat.completions.create(messages=HELLO, **SEEDED, stream=True))[-1].metrics["seed"] == 4


def test_parts_roles_and_history(client):
    call = {"id": "1", "type": "function", "function": {"name": "time", "arguments": "{}"}}
    past = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "noon"},
    ]
    parts = [{"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]
    replies = [
        client.chat.completions.create(messages=start + past, **SEEDED)
        for start in (parts, [{"role": "system", "content": "a\nb"}])
    ]
    assert replies[0].choices == replies[1].choices


def test_chat_logprobs_have_bytes_that_make_the_text(client):
    [choice] = whole_and_streamed(
        client, messages=HELLO, **SEEDED, logprobs=True, top_logprobs=3, logit_bias={256: -100, 257: -100}
    ).choices
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace") == choice.message.content
    assert all(len(entry.top_logprobs) == 3 and entry.logprob <= entry.top_logprobs[0].logprob < 0 for entry in entries)


@pytest.mark.parametrize("prompt", ["the cat", ["a", "b"], [5, 6], [[5, 6], [7]]])
def test_completions_in_every_form(client, plain, prompt):
    results = plain.generate(prompt, SamplingParams(seed=1, max_tokens=16, n=2, stop=list("abcde")))
    request = {"model": "tiny", "prompt": prompt, "seed": 1, "n": 2, "stop": list("abcde")}
    expected, streamed = [output.text for result in results for output in result.outputs], {}
    assert [choice.text for choice in client.completions.create(**request).choices] == expected
    for [choice] in (chunk.choices for chunk in client.completions.create(**request, stream=True)):
        streamed[choice.index] = streamed.get(choice.index, "") + choice.text
    assert streamed == dict(enumerate(expected))


@pytest.mark.parametrize("tokens", [0, 1])
def test_echo_scores_a_long_cached_prompt_as_transformers_does(client, oracle, tokens):
    prompt = [(7 * index) % 90 for index in range(300)]
    expected = oracle(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)[range(299), prompt[1:]]
    client.completions.create(model="tiny", prompt=prompt)
    reply = client.completions.create(
        model="tiny", prompt=prompt, echo=True, logprobs=1, max_tokens=tokens, temperature=0
    )
    scores = reply.choices[0].logprobs
    assert len(scores.tokens) == len(scores.top_logprobs) == 300 + tokens == reply.usage.total_tokens
    assert scores.token_logprobs[:300] == pytest.approx([None, *expected.tolist()], abs=1e-3)
    assert all(
        reply.choices[0].text[start] == token
        for start, token in zip(scores.text_offset[:300], scores.tokens, strict=False)
    )


def test_filtered_tokens_have_finite_logprobs(client):
    reply = client.completions.create(model="tiny", prompt="hi", echo=True, logprobs=5, extra_body={"top_k": 1})
    assert reply.choices[0].text.startswith("hi")
    assert all(-9999 <= x <= 0 for top in reply.choices[0].logprobs.top_logprobs[1:] for x in top.values())


def test_characters_split_over_tokens(client, says):
    says("🌵🙂 사막")
    assert whole_and_streamed(client, messages=HELLO, model="tiny").choices[0].message.content == "🌵🙂 사막"
    assert (
        whole_and_streamed(client, messages=HELLO, model="tiny", max_completion_tokens=6).choices[0].message.content
        == "🌵\ufffd"
    )


class Cactus(pydantic.BaseModel):
    kind: Literal["saguaro", "cholla"]
    arms: int = pydantic.Field(ge=0, le=50)


def test_parse_and_json_with_speculation_left_on(client):
    reply = client.chat.completions.parse(model="tiny", messages=HELLO, response_format=Cactus, seed=1)
    assert isinstance(reply.choices[0].message.parsed, Cactus)
    assert reply.metrics["speculative_decoding"]["mean_acceptance_length"] > 2
    closing = {token: 5 for token in (1, 92)}  # a quote and a brace
    reply = whole_and_streamed(
        client, model="tiny", messages=HELLO, response_format={"type": "json_object"}, seed=2, logit_bias=closing
    )
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


@pytest.mark.parametrize(
    ("text", "content", "reasoning"),
    [
        ('<think>\nHm.\n</think>\n\nSure.\n<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n'
         '</tool_call>\n<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>', "Sure.", "Hm."),
        ('{"name": "weather", "parameters": {"city": "Oslo"}}; {"name": "time", "parameters": {}}', None, None),
    ],
)  # fmt: skip
def test_tool_calls_and_reasoning(client, says, text, content, reasoning):
    says(text)
    request = {"model": "tiny", "messages": HELLO, "tools": TOOLS}
    [choice] = whole_and_streamed(client, **request).choices
    assert (choice.finish_reason, choice.message.content, getattr(choice.message, "reasoning", None)) == (
        "tool_calls",
        content,
        reasoning,
    )
    assert [(call.function.name, call.function.arguments) for call in choice.message.tool_calls] == [
        ("weather", '{"city": "Oslo"}'),
        ("time", "{}"),
    ]
    assert len(whole_and_streamed(client, **request, parallel_tool_calls=False).choices[0].message.tool_calls) == 1
    assert "Oslo" in whole_and_streamed(client, **request, tool_choice="none").choices[0].message.content


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_a_forced_call_follows_its_schema(client, choice):
    reply = whole_and_streamed(client, model="tiny", messages=HELLO, tools=TOOLS, tool_choice=choice, n=4, seed=1)
    calls = {(call.function.name, call.function.arguments) for one in reply.choices for call in one.message.tool_calls}
    weather = {("weather", f'{{"city": "{city}"}}') for city in ("Oslo", "Lima")}
    assert calls <= (weather | {("time", "{}")} if choice == "required" else weather)


def test_tools_beside_a_response_format_allow_either(client):
    form = {"type": "json_schema", "json_schema": {"name": "w", "schema": WEATHER}}
    reply = client.chat.completions.create(
        model="tiny", messages=HELLO, tools=TOOLS, response_format=form, n=16, seed=1, temperature=2
    )
    assert {choice.finish_reason for choice in reply.choices} == {"stop", "tool_calls"}
    assert all(choice.message.tool_calls or json.loads(choice.message.content)["city"] for choice in reply.choices)


def test_models_and_tokens(served, client, target):
    [card] = client.models.list()
    assert (card.id, card.root) == (client.models.retrieve("tiny").id, target)
    tokens = served.http.post("/tokenize", json={"prompt": "the é", "add_special_tokens": False}).json()["tokens"]
    assert served.http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": "the é"}
    assert served.http.post("/tokenize", json={"messages": HELLO}).json()["tokens"].count(256) == 1
    with pytest.raises(openai.NotFoundError, match="'tiny' is"):
        client.completions.create(model="gpt", prompt="a")


def test_a_schema_where_llama_cpp_takes_it(client):
    form = {"type": "json_object", "schema": {"const": [7]}}
    assert (
        client.chat.completions.create(model="tiny", messages=HELLO, response_format=form).choices[0].message.content
        == "[7]"
    )


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_json": {"const": [7]}}, r"\[7\]"),
        ({"guided_json": '{"const": [7]}'}, r"\[7\]"),
        ({"json_schema": {"const": [7]}}, r"\[7\]"),
        ({"guided_regex": r"[0-9]{2}/[a-c]"}, r"[0-9]{2}/[a-c]"),
        ({"guided_choice": ["yes", 'n"o 🌵']}, 'yes|n"o 🌵'),
        ({"guided_grammar": 'start: "a" ("b" | "c")'}, "a[bc]"),
        ({"grammar": 'root ::= "a" some-more\nsome-more ::= [b-d]'}, "a[b-d]"),
    ],
)
def test_other_servers_names_for_structured_output(client, fields, pattern):
    reply = client.chat.completions.create(model="tiny", messages=HELLO, n=4, seed=1, extra_body=fields)
    assert all(re.fullmatch(pattern, choice.message.content) for choice in reply.choices)
    completion = client.completions.create(model="tiny", prompt="a", seed=1, extra_body=fields)
    assert re.fullmatch(pattern, completion.choices[0].text)


def test_fields_at_their_neutral_values_pass_and_llama_cpps_names_work(client):
    theirs = {"n_predict": 9, "repeat_penalty": 3, "mirostat": 0, "typical_p": 1.0, "bad_words": [], "grammar": ""}
    replies = [
        client.chat.completions.create(model="tiny", messages=HELLO, temperature=0, extra_body=fields).choices
        for fields in (theirs, {"max_tokens": 9, "repetition_penalty": 3}, {"max_tokens": 9})
    ]
    assert replies[0] == replies[1] != replies[2]


def test_the_last_message_is_continued(served, client):
    begun = {"messages": [*HELLO, {"role": "assistant", "content": "Well,"}], "temperature": 0, "max_tokens": 8}
    more = {"continue_final_message": True, "add_generation_prompt": False}
    reply = client.chat.completions.create(model="tiny", **begun, extra_body=more)
    raw = client.completions.create(model="tiny", prompt="[user]Hello[assistant]Well,", temperature=0, max_tokens=8)
    assert reply.choices[0].message.content == raw.choices[0].text
    assert served.http.post("/tokenize", json=begun | more).json()["count"] == raw.usage.prompt_tokens


@pytest.mark.parametrize("asked", [{"tool_choice": "required"}, {"response_format": {"type": "json_object"}}])
def test_a_pattern_that_cannot_be_enforced_matters_only_if_strict(client, asked):
    properties = {"file": {"type": "string", "pattern": "^(?![.])[a-z.]+$", "maxLength": 3}, "mode": {"enum": ["r"]}}
    schema = {"type": "object", "properties": properties, "required": ["file", "mode"], "additionalProperties": False}
    request = {"model": "tiny", "messages": HELLO, "seed": 1, "n": 8, "max_tokens": 120, "temperature": 2, **asked}
    function = {"name": "open", "parameters": schema}
    reply = client.chat.completions.create(**request, tools=[{"type": "function", "function": function}])
    calls = [json.loads(call.function.arguments) for one in reply.choices for call in one.message.tool_calls or []]
    assert calls and all(call["mode"] == "r" and len(call["file"]) <= 3 for call in calls)
    with pytest.raises(openai.BadRequestError, match="cannot be used"):
        client.chat.completions.create(**request, tools=[{"type": "function", "function": function | {"strict": True}}])


def test_the_template_sees_a_tools_keys_in_the_clients_order(served):
    function = {"name": "f", "description": "d", "parameters": {"type": "object"}}
    tools = [{"type": "function", "function": function}]
    tokens = served.http.post("/tokenize", json={"messages": HELLO, "tools": tools}).json()["tokens"]
    assert json.dumps(function) in served.parts.input_processor.tokenizer.decode(tokens)


def test_arguments_stream_as_they_come_and_a_cut_call_is_not_finished(client, says):
    text = '<tool_call>{"name": "weather", "arguments": {"city": "Llanfairpwllgwyngyll"}}</tool_call>'
    says(text)
    request = {"model": "tiny", "messages": HELLO, "tools": TOOLS}
    chunks = client.chat.completions.create(**request, stream=True)
    deltas = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    assert len(deltas) > 4 and [bool(delta.id) for delta in deltas].count(True) == 1
    [cut] = whole_and_streamed(client, **request, max_tokens=60).choices
    assert (
        cut.finish_reason == "length" and cut.message.content == '{"name": "weather", "arguments": {"city": "Llanfairp'
    )


def test_without_a_speculation_cache_drafted_tokens_are_neither_hits_nor_misses(target):
    with serving(Settings(target, target, mode="sd", lookahead=2)) as served:
        chunks = served.client.chat.completions.create(
            messages=HELLO, **SEEDED, stream=True, extra_body={"timeline": True}
        )
        rounds = [chunk.timeline for chunk in chunks if hasattr(chunk, "timeline")]
    assert {token["origin"] for round in rounds for token in round["tokens"]} == {"drafted", "bonus"}
