"""Any history reaches the model with its meaning, whatever the template's capabilities."""

import itertools
import json
import random
import re
import sys

import pytest

from saguaro.chat.conversation import normalize
from saguaro.chat.template import Chat
from saguaro.errors import PromptError, PromptTooLong
from tests.chat.templates import STUDIED, template

PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Tells.", "parameters": PORT}}
    for name in ("tide", "wind")
]
each_template = pytest.mark.parametrize("name", STUDIED)


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(key, port, name="tide"):
    return {"id": key, "type": "function", "function": {"name": name, "arguments": json.dumps({"port": port})}}


def calling(*calls, content=None, **more):
    return say("assistant", content, tool_calls=list(calls), **more)


def result(key, content, **more):
    return say("tool", content, tool_call_id=key, **more)


def prompt(name, messages, tools=None, effort=None, **variables):
    return template(name).render(Chat(messages, variables, tools, reasoning_effort=effort)).text


def in_order(text, *words):
    places = [text.find(word) for word in words]
    return -1 not in places and places == sorted(places)


def any_history(rng):
    """Roles in any order. Results come shuffled, late, twice or never. Also gives words that must keep their order."""
    words = (f"Word{number}q" for number in itertools.count())
    messages, orders = [], [[]]
    for _ in range(rng.randint(1, 6)):
        role = rng.choice(["system", "developer", "user", "user", "assistant", "tool", "calls", "calls", "empty"])
        if role == "empty":
            messages.append(say(rng.choice(["user", "assistant"]), ""))
        elif role != "calls":
            word = next(words)
            is_repeat = role == "tool" and messages and messages[-1]["role"] != "user"
            messages += [say("user", "Go on.")] if is_repeat else []
            messages.append(result("unknown", word) if role == "tool" else say(role, word))
            orders += [[word]] if role != "user" and role != "assistant" else []
            orders[0] += [word] if role in ("user", "assistant") else []
        else:
            ports = [next(words) for _ in range(rng.randint(1, 3))]
            answers = {port: next(words) for port in ports if rng.random() < 0.85}
            remark = [next(words)] if rng.random() < 0.5 else []
            calls = [call(f"id_{port[4:]}", port, rng.choice(["tide", "wind"])) for port in ports]
            messages.append(calling(*calls, content="".join(remark), reasoning=rng.choice(["", "Hm."])))
            results = [result(f"id_{port[4:]}", answer) for port, answer in answers.items()]
            between = [say(rng.choice(["user", "system"]), next(words))] if rng.random() < 0.2 else []
            messages += rng.sample([*results, *between], len(results) + len(between))
            orders[0] += [*remark, ports[0]]
            orders += [ports, list(answers.values()), *map(list, answers.items())]
            orders += [[message["content"]] for message in between]
    return messages, orders


@each_template
def test_any_history_reaches_the_model_whole_and_in_order(name):
    for seed in range(40 if name.isupper() else 400):
        rng = random.Random(seed)
        messages, orders = any_history(rng)
        tools = rng.choice([TOOLS, TOOLS, None])
        text = prompt(name, messages, tools)
        assert all(in_order(text, *words) for words in orders), (seed, messages, text)
        assert not tools or "wind" in text, (seed, messages, text)
        assert text == prompt(name, messages, tools), seed


@each_template
def test_results_go_in_the_calls_order(name):
    start = [say("user", "Both?"), calling(call("a", "Cork"), call("b", "Oslo", "wind"))]
    first, second = result("a", "High"), result("b", "Calm")
    assert prompt(name, [*start, second, first], TOOLS) == prompt(name, [*start, first, second], TOOLS)
    assert in_order(prompt(name, [*start, second], TOOLS), "No result has come", "Calm")
    # Ollama's clients give names, and no ids.
    start = [say("user", "Both?"), calling(call(None, "Cork"), call(None, "Oslo", "wind"))]
    named = [say("tool", "Calm", name="wind"), say("tool", "High", name="tide")]
    assert in_order(prompt(name, [*start, *named], TOOLS), "High", "Calm")


@each_template
def test_a_remark_between_a_call_and_its_result_joins_the_call(name):
    question, answer = say("user", "When?"), result("a", "Noon")
    apart = prompt(name, [question, calling(call("a", "Cork")), say("assistant", "Wait."), answer], TOOLS)
    assert apart == prompt(name, [question, calling(call("a", "Cork"), content="Wait."), answer], TOOLS)


def test_a_late_or_second_result_is_not_taken_for_another_calls():
    late = [calling(call("a", "Cork", "wind")), say("user", "And?"), calling(call("b", "Oslo")), result("a", "Calm")]
    assert prompt("HERMES", late, TOOLS).endswith(
        "call]</s>[user]<tool_response>wind: Calm</tool_response></s>[assistant]"
    )
    twice = [calling(call("a", "Cork"), call("b", "Oslo")), result("a", "One"), result("b", "Two"), result("a", "More")]
    assert "[tool]One\n\nMore</s>[tool]Two</s>" in prompt("HERMES", twice, TOOLS)


def test_a_users_words_after_a_result_stay_the_users():
    messages = [
        say("user", "When?"),
        calling(call("a", "Cork"), content="Wait."),
        result("a", "Noon"),
        say("user", "Stop"),
    ]
    assert prompt("MISTRAL_STRICT", messages) == (
        '[user]When?[/user]Wait.[TOOL_CALLS]tide[ARGS]{"port": "Cork"}</s>[tool]Noon[/tool][user]Stop[/user]'
    )


@each_template
def test_a_history_needs_no_user(name):
    assert "Rule" in prompt(name, [say("system", "Rule")])
    text = prompt(name, [say("system", "Rule"), calling(call("a", "Cork")), result("a", "Noon")], TOOLS)
    assert in_order(text, "Rule", "Cork", "Noon")


@each_template
def test_the_reasoning_of_the_present_turn_reaches_a_model_that_reasons(name):
    messages = [say("user", "When?"), calling(call("a", "Cork"), reasoning="Ponder"), result("a", "Noon")]
    # QwQ's and R1's templates remove it on purpose.
    is_removed = "split('</think>')" in STUDIED[name] and "reasoning_content" not in STUDIED[name]
    assert in_order(prompt(name, messages, TOOLS), "Ponder", "Cork") or is_removed or not template(name).thinks


@each_template
def test_an_answer_that_mentions_a_mark_of_reasoning_is_kept_whole(name):
    answer = "Close it with `</think>` at last."
    assert answer in prompt(name, [say("user", "How?"), say("assistant", answer), say("user", "And?")])


@each_template
@pytest.mark.parametrize("shape", ["{}I know this.{}", "{} I know this. {}\nIt is", "{}\nI know", "It is"])
def test_a_message_is_continued_however_it_is_spaced(name, shape):
    thinking = template(name).render(Chat([say("user", "Hi")])).reading.format.thinking
    begun = shape.format(thinking.opening, thinking.closing)
    rendered = template(name).render(
        Chat([say("user", "Why?"), say("assistant", begun)], {"continue_final_message": True})
    )
    assert rendered.text.endswith(begun) and rendered.text.partition("Why?")[2].count(thinking.opening) <= 1
    assert (rendered.reading.open_thinking is not None) == (shape.count("{}") == 1)


def test_an_empty_answer_can_be_continued():
    messages = [say("user", "Why?"), say("assistant", "")]
    assert prompt("MISTRAL_STRICT", messages, continue_final_message=True) == "[user]Why?[/user]"


@each_template
@pytest.mark.parametrize("system", [[], [say("system", "Rule")]], ids=["", "system"])
@pytest.mark.parametrize("tools", [None, TOOLS], ids=["", "tools"])
def test_reasoning_is_switched_however_the_request_says_it(name, system, tools):
    messages = [*system, say("user", "Why?")]
    on, off = (prompt(name, messages, tools, enable_thinking=value) for value in (True, False))
    assert (on, off) == tuple(prompt(name, messages, tools, thinking=value) for value in (True, False))
    assert off == prompt(name, messages, tools, "none")
    if re.search(r"<think>|\[THINK\]|\b(enable_thinking|reasoning_effort)\b", STUDIED[name]):
        assert on != off and prompt(name, messages, tools, "medium") != off


def test_the_words_that_ask_for_reasoning_are_kept_beside_a_system_message():
    assert "Be good. Reason inside" in prompt("GRANITE", [say("user", "Why?")], effort="high")
    assert "Rule\n\nReason inside" in prompt("GRANITE", [say("system", "Rule"), say("user", "Why?")], effort="high")


@each_template
def test_documents_reach_the_prompt_or_are_refused(name):
    documents = [{"title": "Almanac", "text": "Noon", "page": "Ninth"}, "Dusk"]
    if "documents" in STUDIED[name]:
        text = prompt(name, [say("user", "When?")], documents=documents)
        assert all(word in text for word in ("Almanac", "Noon", "Ninth", "Dusk"))
    else:
        with pytest.raises(PromptError, match="no place for documents"):
            prompt(name, [say("user", "When?")], documents=documents)


@each_template
def test_a_replys_text_can_be_sent_back_as_it_is(name):
    own = template(name).render(Chat([say("user", "Hi")])).reading.format
    messages = [say("user", "When?"), say("assistant", own.write("tide", {"port": "Cork"})), say("tool", "Noon")]
    assert in_order(prompt(name, messages, TOOLS), "Cork", "Noon")
    if own.framing:
        reply = f"{own.write_thinking('Hm.')}{own.answer_opening}Noon"
        assert "final<|message|><|" not in (text := prompt(name, [messages[0], say("assistant", reply), messages[0]]))
        assert text == prompt(name, [messages[0], say("assistant", "Noon", reasoning="Hm."), messages[0]])


def test_a_part_that_the_model_cannot_see_is_a_note_except_in_the_question():
    image = {"type": "image_url", "image_url": {"url": "data:"}}
    parts = [{"type": "text", "text": "Look"}, image, {"type": "tool_reference", "tool_name": "wind"}]
    history = [say("user", [image]), calling(call("a", "Cork")), result("a", parts), say("user", [image])]
    note = "[The image here is left out: this model cannot read it]"
    texts = [message["content"] for message in normalize(history)]
    assert texts == [note, "", f"Look\n{note}\n[A reference to the tool wind]", note]
    with pytest.raises(PromptError, match="message 0: content must be text"):
        normalize(history[:1])


def test_older_and_rarer_shapes_keep_what_they_say():
    messages = [
        say("user", "Hi", name="Ann"),
        say("assistant", None, refusal="Never"),
        say("user", "Please", name="Bo"),
        say("assistant", None, function_call={"name": "tide", "arguments": '{"port": "Co'}),
        say("function", None, name="tide"),
        calling({"id": "a", "type": "custom", "custom": {"name": "patch", "input": "Lines"}}),
        result("a", {"done": True}),
    ]
    words = ["Ann: Hi", "Never", "Bo: Please", "Co", "[tool]", '{"input": "Lines"}', '{"done": true}']
    assert in_order(prompt("HERMES", messages), *words)


def test_earlier_tokens_go_before_the_prompt():
    alone, later = (template("HERMES").render(Chat([say("user", "Hi")], context=ids)).tokens for ids in ((), (7, 8)))
    assert later == [7, 8, *alone]


def wide_turn(count):
    keys = [f"id{number}" for number in range(count)]
    return [
        say("user", "All?"),
        calling(*(call(key, "Cork") for key in keys)),
        *(result(key, "Noon") for key in keys[::-1]),
    ]


@pytest.mark.parametrize("name", ["HERMES", "MISTRAL_STRICT", "LLAMA", "OLD_GEMMA"])
def test_the_work_grows_with_the_history_and_no_faster(name):
    def work(count):
        steps = itertools.count()
        previous = sys.getprofile()
        sys.setprofile(lambda *_: next(steps))
        try:
            prompt(name, wide_turn(count), TOOLS)
        finally:
            sys.setprofile(previous)
        return next(steps)

    prompt(name, wide_turn(2), TOOLS)
    assert work(200) < 4.2 * work(50)


def test_a_template_whose_time_is_quadratic_is_spared_a_huge_history():
    assert prompt("HERMES", wide_turn(4200), TOOLS).count("Noon") == 4200
    with pytest.raises(PromptTooLong, match="4202 messages"):
        template("HERMES").render(Chat(wide_turn(4200)), max_tokens=4096)
    with pytest.raises(PromptError, match="too slow for 4202 messages"):
        prompt("GEMMA", wide_turn(4200), TOOLS)
