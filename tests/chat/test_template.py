"""Conversations under templates that are particular about them."""

import json

import pytest

from saguaro.chat.template import Chat, ChatTemplate
from saguaro.errors import PromptError
from saguaro.text.tokenizer import Tokenizer
from tests import tiny
from tests.chat import templates

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "tide"}}]


def call(number, port):
    return {"id": f"call_{number:024}", "function": {"name": "tide", "arguments": json.dumps({"port": port})}}


AGENT = [
    {"role": "system", "content": "Rule1"},
    {"role": "developer", "content": "Rule2"},
    {"role": "user", "content": "Context"},
    {"role": "user", "content": "Question"},
    {"role": "assistant", "content": "Remark", "reasoning": "Hm", "tool_calls": [call(1, "Oslo"), call(2, "Lima")]},
    {"role": "tool", "tool_call_id": call(1, "")["id"], "content": "Result1"},
    {"role": "tool", "tool_call_id": call(2, "")["id"], "content": "Result2"},
    {"role": "system", "content": "Reminder"},
]


def render(source, messages, *tokens, **options):
    wrapped = tiny.byte_tokenizer()
    wrapped.chat_template = source
    wrapped.add_tokens(list(tokens))
    return ChatTemplate(Tokenizer(wrapped)).render(Chat(messages, **options))


@pytest.mark.parametrize("source", templates.ALL.values(), ids=templates.ALL)
def test_an_agents_history_is_taken_whole_and_keeps_the_prefix(source):
    first, second = (render(source, AGENT[:end], tools=TOOLS).text for end in (4, None))
    words = ["Rule1", "Rule2", "Context", "Question", "Remark", "Oslo", "Result1", "Result2", "Reminder"]
    assert sorted(words, key=second.index) == words
    assert "Lima" in second and "tide" in first
    assert second.startswith(first.partition("[assistant]")[0])


def test_short_ids_still_pair_calls_with_results():
    text = render(templates.MISTRAL, AGENT, tools=TOOLS).text
    first, second = (part[:9] for part in text.split("[CALL_ID]")[1:])
    assert first != second and f"{first}Result1" in text and f"{second}Result2" in text


def test_calls_that_a_template_drops_are_written_in_its_own_format():
    assert 'Remark<|tool_call_start|>[tide(port="Oslo")]<|tool_call_end|>' in render(templates.LFM, AGENT).text


def test_tools_reach_a_model_whose_template_ignores_them():
    text = render(tiny.TEMPLATE, AGENT[3:6], tools=TOOLS).text
    assert text.startswith("<s>[system]You may call") and json.dumps(TOOLS[0]) in text
    assert '<tool_call>{"name": "tide", "arguments": {"port": "Lima"}}</tool_call>[user]<tool_response>Result1' in text


def test_system_messages_are_merged_only_where_the_template_takes_one():
    assert render(templates.QWEN_XML, AGENT[:3]).text.startswith("[system]Rule1\n\nRule2<|im_end|>")
    assert render(templates.HERMES, AGENT[:3]).text.startswith("[system]Rule1</s>[system]Rule2</s>")


def test_an_effort_becomes_a_word_that_the_template_knows():
    assert render(templates.QWEN_XML, HELLO, reasoning_effort="high").text.startswith("xhigh[user]")
    assert render(templates.QWEN_XML, HELLO).reading.open_thinking
    off = render(templates.QWEN_XML, HELLO, reasoning_effort="none")
    assert off.text.endswith("<think>\n\n</think>\n\n") and not (off.reading.open_thinking or off.may_think)


def test_choosing_among_the_tools_leaves_the_prompt_as_it_is():
    tools = [*TOOLS, {"type": "function", "function": {"name": "time"}}]
    every, one, none = (
        render(templates.HERMES, HELLO, "<tool_call>", tools=tools, may_call=names) for names in (None, {"time"}, ())
    )
    assert every.text == one.text == none.text
    assert (list(one.reading.tools), one.banned_ids, len(none.banned_ids)) == (["time"], set(), 1)
    # Where no one token opens a call, none can be banned, and the model is not shown the tools.
    assert "tide" not in render(templates.HERMES, HELLO, tools=tools, may_call=()).text


def test_a_python_function_is_a_tool():
    def tide(port: str):
        """The tide.

        Args:
            port: Where.
        """

    assert render(templates.HERMES, HELLO, tools=[tide]).reading.tools["tide"].schema.member("port").types == {"string"}
    with pytest.raises(PromptError, match="cannot be offered as a tool"):
        render(templates.HERMES, HELLO, tools=[lambda port: None])
