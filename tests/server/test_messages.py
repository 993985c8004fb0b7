"""Whatever Anthropic's Messages API accepts reaches the model with its meaning."""

import random

import anthropic
import pytest
from anthropic.types import beta

from saguaro.text import tokenizer
from tests.server.protocols import Messages
from tests.server.samples import field, kinds, sample

COUNT = "/v1/messages/count_tokens"
HELLO = {"role": "user", "content": "Hello"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "PIXELS"}}
CALL = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "read", "input": {}}]}
TOOL = {"name": "read", "input_schema": {"type": "object"}}


def text(words):
    return {"type": "text", "text": words}


def result(*blocks, **more):
    return {"type": "tool_result", "tool_use_id": "a", "content": list(blocks), **more}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


@pytest.fixture
def client(served):
    return Messages(served.url).client


def test_every_block_of_the_clients_types_is_accepted(served, rendered):
    choose = random.Random(0).choice
    roles = kinds(beta.BetaMessageParam)
    blocks = [(turn, kind) for turn in roles for kind in kinds(field(turn, "content"))]
    assert len(blocks) > 40
    for turn, kind in blocks:
        for is_full in (False, True):
            block = sample(kind, choose, is_full)
            earlier = {"role": sample(field(turn, "role"), choose, False), "content": [block]}
            history = [HELLO, CALL, earlier, {"role": "assistant", "content": "Yes."}, user(text("Go on."))]
            response = served.http.post(COUNT, json={"messages": history})
            assert response.status_code == 200 or "toolset_" in response.text, (block, response.text)


def test_every_tool_of_the_clients_types_is_offered_refused_or_the_providers(served, rendered):
    providers = ("web_", "code_execution", "advisor", "tool_search")
    for kind in kinds(beta.BetaToolUnionParam):
        tool = sample(kind, random.Random(0).choice, is_full=False)
        body = {"messages": [HELLO], "tools": [tool]}
        if "toolset" in tool.get("type", ""):
            assert f"{tool['type']!r} are not supported" in served.http.post(COUNT, json=body).text
        else:
            assert (f'"name": "{tool["name"]}"' in rendered(COUNT, **body)) != tool["name"].startswith(providers)


def test_a_tool_that_the_client_runs_is_called(client, says, prompts):
    says('<tool_call>\n{"name": "bash", "arguments": {"command": "ls"}}\n</tool_call>')
    tools = [{"type": "bash_20250124", "name": "bash"}]
    [call] = client.messages.create(model="tiny", messages=[HELLO], tools=tools, max_tokens=99).content
    assert (call.type, call.name, call.input) == ("tool_use", "bash", {"command": "ls"})
    assert '"command": {"type": "string"}' in prompts[0]


def test_documents_and_search_results_are_read(rendered):
    plain = {"type": "document", "title": "Tides", "context": "Old", "source": {"type": "text", "data": "High at 6."}}
    pieces = {"type": "document", "source": {"type": "content", "content": [text("Low at 12.")]}}
    found = {"type": "search_result", "source": "almanac", "title": "Moon", "content": [text("Full.")]}
    assert rendered(COUNT, messages=[user(plain, pieces, found, text("When?"))]) == (
        "[user]<document>\ntitle: Tides\ncontext: Old\nHigh at 6.\n</document>\n<document>\nLow at 12.\n</document>\n"
        "<search_result>\ntitle: Moon\nsource: almanac\nFull.\n</search_result>\nWhen?</s>[assistant]"
    )


@pytest.mark.parametrize(
    "later",
    [
        [CALL, user(result(text("Seen:"), IMAGE))],
        [CALL, user(result(IMAGE, is_error=True))],
        [CALL, user(result(text("Seen:")), IMAGE)],
        [user(IMAGE), {"role": "assistant", "content": "No."}, HELLO],
    ],
)
def test_an_image_in_the_history_becomes_a_note(rendered, later):
    prompt = rendered(COUNT, messages=[HELLO, *later])
    assert "image here is left out" in prompt and "PIXELS" not in prompt


def test_a_result_keeps_its_references_and_its_state(rendered):
    def prompt(block):
        return rendered(COUNT, messages=[HELLO, CALL, user(block)])

    assert "tide_table" in prompt(result({"type": "tool_reference", "tool_name": "tide_table"}))
    assert "[tool]Error: No." in prompt(result(text("No."), status="failed"))
    assert "[tool]Still running: 10%" in prompt(result(text("10%"), status="running"))


def test_what_the_provider_ran_stays_in_its_order(rendered):
    page = {"type": "web_search_result", "title": "Tides", "url": "u", "encrypted_content": "SEALED"}
    blocks = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "tide"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [page]},
        text("At six."),
    ]
    prompt = rendered(COUNT, messages=[HELLO, {"role": "assistant", "content": blocks}, HELLO])
    assert prompt.index('{"query": "tide"}') < prompt.index("[tool]") < prompt.index("Tides") < prompt.index("At six.")
    assert "SEALED" not in prompt


def test_a_summary_stands_for_the_turns_before_it(rendered):
    summary = {"role": "assistant", "content": [{"type": "compaction", "content": "We met."}, text("So.")]}
    prompt = rendered(COUNT, messages=[user(text("OLD")), summary, HELLO], system="Be brief.")
    assert "OLD" not in prompt and all(words in prompt for words in ("Be brief.", "We met.", "[assistant]So."))


def test_system_messages_change_the_tools_and_may_be_cleared(served, rendered):
    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": TOOL}}
    removed = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "read"}}
    once = {"role": "system", "content": [added, text("ONCE")], "clear_at": "next_user_message"}
    assert "ONCE" in rendered(COUNT, messages=[HELLO, once])
    later = rendered(COUNT, messages=[HELLO, once, HELLO])
    assert "ONCE" not in later and '"name": "read"' in later
    body = {"messages": [HELLO, once, {"role": "system", "content": [removed]}], "tool_choice": {"type": "any"}}
    assert "not in tools" in served.http.post(COUNT, json=body).text


def test_old_thinking_is_cleared_as_asked(rendered):
    def turn(thought):
        return [HELLO, {"role": "assistant", "content": [{"type": "thinking", "thinking": thought}, text("Yes.")]}]

    def thoughts(keep):
        edits = {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}
        prompt = rendered(COUNT, messages=[*turn("FIRST"), *turn("SECOND"), HELLO], context_management=edits)
        return [thought for thought in ("FIRST", "SECOND") if thought in prompt]

    assert thoughts("all") == ["FIRST", "SECOND"]
    assert thoughts({"type": "thinking_turns", "value": 1}) == ["SECOND"]


def test_an_edit_of_the_history_is_refused_once_it_is_due(served):
    def status(tokens):
        edit = {"type": "clear_tool_uses_20250919", "trigger": {"type": "input_tokens", "value": tokens}}
        body = {"messages": [HELLO], "max_tokens": 1, "context_management": {"edits": [edit]}}
        return served.http.post("/v1/messages", json=body).status_code

    assert (status(1000), status(5)) == (200, 400)


def test_a_budget_for_thinking_chooses_the_effort(served, rendered, monkeypatch):
    template = "{{ reasoning_effort }}:{% for m in messages %}{{ m.content }}{% endfor %}"
    monkeypatch.setattr(served.parts.input_processor.tokenizer.wrapped, "chat_template", template)
    for budget, effort in ((1024, "low"), (8000, "medium"), (31999, "high")):
        prompt = rendered(COUNT, messages=[HELLO], thinking={"type": "enabled", "budget_tokens": budget})
        assert prompt.startswith(f"{effort}:")


def test_no_tokens_warms_the_cache(client):
    request = {"model": "tiny", "messages": [user(text("Warm this up. " * 9))]}
    reply = client.messages.create(**request, max_tokens=0)
    assert (reply.content, reply.stop_reason, reply.usage.output_tokens) == ([], "max_tokens", 0)
    with client.messages.stream(**request, max_tokens=0) as events:
        streamed = events.get_final_message()
    assert streamed.content == [] and streamed.usage.cache_read_input_tokens > 64


@pytest.mark.parametrize(("max_tokens", "reason"), [(3, "max_tokens"), (900, "model_context_window_exceeded")])
def test_a_full_context_is_told_from_the_limit(client, says, max_tokens, reason):
    says("y" * 99)
    reply = client.messages.create(model="tiny", messages=[user(text("x" * 990))], max_tokens=max_tokens)
    assert anthropic.types.Message.model_validate(reply.to_dict()).stop_reason == reason


def test_a_chat_of_empty_turns_is_refused(served):
    response = served.http.post(COUNT, json={"messages": [{"role": "assistant", "content": []}]})
    assert response.status_code == 400


def test_an_empty_last_message_of_the_assistants_begins_nothing(rendered):
    for content in ("", []):
        prompt = rendered(COUNT, messages=[HELLO, {"role": "assistant", "content": content}])
        assert prompt == "[user]Hello</s>[assistant]"


def test_a_paused_turn_that_ends_in_a_call_is_answered(rendered):
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    prompt = rendered(COUNT, messages=[HELLO, {"role": "assistant", "content": [text("Wait."), search]}])
    assert "web_search" in prompt and prompt.endswith("[assistant]")


def test_an_overflow_gives_the_true_count_or_none(served, client, monkeypatch):
    request = {"model": "tiny", "messages": [user(text("7" * 120_000))]}
    counted = client.messages.count_tokens(**request).input_tokens
    with pytest.raises(anthropic.BadRequestError, match=f"prompt is too long: {counted} tokens > 1023 maximum"):
        client.messages.create(**request, max_tokens=1)
    monkeypatch.setattr(tokenizer, "_MAX_COUNTED_TOKENS", 2000)
    for messages in ([user(text("7" * 500_000))], [HELLO] * 2000):
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long: more than 1023 tokens"):
            client.messages.create(model="tiny", messages=messages, max_tokens=1)
