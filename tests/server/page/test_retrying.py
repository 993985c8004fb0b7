"""A retry or a new chat costs nothing that was typed or received, and one that fails changes nothing."""

import json

import pytest
from playwright.sync_api import expect

from tests.server.browser import COMPLETIONS, DONE, chunk

LESS = "Retry without older messages"
CUT = 'data: {"choices": [{"delta": {}, "finish_reason": "length"}]}\n\n' + DONE


@pytest.fixture
def full(tab, small):
    """A chat whose last message does not fit after the first."""
    tab.open(small.url)
    tab.answer_with(chunk("x" * 160) + DONE)
    tab.ask("first")
    tab.ask("second")
    return tab


@pytest.mark.parametrize("button", ["New chat", pytest.param("Clear", marks=pytest.mark.slow)])
def test_a_new_chat_puts_the_unanswered_message_in_the_box_and_undo_takes_it_out(full, button):
    full.box.fill("typed")
    full.button(button).click()
    expect(full.box).to_have_value("second\n\ntyped")
    full.button("Undo").click()
    expect(full.questions).to_have_text(["first", "second"])
    expect(full.box).to_have_value("typed")


def test_a_cleared_chat_outlives_a_message_that_fails(full):
    full.button("New chat").click()
    expect(full.questions).to_have_count(0)
    full.ask("y" * 200)
    full.button("Undo").click()
    expect(full.questions).to_have_text(["first", "second", "y" * 200])


def test_a_message_too_long_by_itself_names_the_limit_and_hides_nothing(tab, small):
    tab.open(small.url)
    tab.answer_with(chunk("one") + DONE)
    tab.ask("first")
    tab.ask("x" * 200)
    tab.button(LESS).click()
    expect(tab.note).to_have_text("This message by itself is too long for the model. Its context holds 160 tokens.")
    expect(tab.button(LESS)).to_have_count(0)
    expect(tab.page.locator(".horizon:visible")).to_have_count(0)
    tab.answer_with(DONE)
    tab.ask("short")
    assert tab.sent[-1] == ["first", "one", "short"]
    expect(tab.page.locator(".note").nth(1)).to_contain_text("The model does not see this message.")


@pytest.mark.parametrize(
    "how",
    ["refused", "reload", pytest.param("empty", marks=pytest.mark.slow), pytest.param("Stop", marks=pytest.mark.slow)],
)
def test_a_retry_that_brings_nothing_changes_nothing(chat, how):
    for question, stream in (("first", chunk("one") + DONE), ("second", chunk("tw") + CUT)):
        chat.answer_with(stream)
        chat.ask(question)
    if how in ("refused", "empty"):
        chat.answer_with(DONE, 503 if how == "refused" else 200)
    else:
        chat.page.route(COMPLETIONS, lambda route: None, times=1)
    with chat.page.expect_request(COMPLETIONS):
        chat.button(LESS).click()
    if how == "Stop":
        chat.button("Stop").click()
    elif how == "reload":
        chat.page.reload()
    else:
        expect(chat.note).to_contain_text("The retry failed.")
    expect(chat.note).to_contain_text("The reply hit the length limit.")
    expect(chat.answers).to_have_text(["one", "tw"])
    chat.ask("third")
    assert chat.sent[-1] == ["first", "one", "second", "tw", "third"]


def test_older_messages_can_be_included_again(full):
    full.answer_with(chunk("two") + DONE)
    full.button(LESS).click()
    full.button("Include them again").press("Enter")
    expect(full.box).to_be_focused()
    expect(full.button("Send")).to_be_enabled()
    full.ask("third")
    assert full.sent[-1] == ["first", "x" * 160, "second", "two", "third"]


def test_a_retry_keeps_the_replies_before_it(chat):
    chat.answer_with(chunk("The first try"))
    chat.ask("Hi")
    chat.answer_with(chunk("Second"))
    for answer in ("Second", "Hello."):
        chat.button("Retry").click()
        expect(chat.answers).to_have_text([answer])
    chat.page.reload()
    for number, text in ((2, "Second"), (1, "The first try")):
        chat.page.get_by_text(f"Earlier reply {number}").click()
        expect(chat.page.get_by_text(text, exact=True)).to_be_visible()
    chat.button("Copy earlier reply").first.click()
    chat.expect_on_clipboard("The first try")
    chat.ask("Next")
    assert chat.sent[-1] == ["Hi", "Hello.", "Next"]


def saved_turn(question, answer, ending, is_forgotten=False):
    """A turn with the fields that version 0.1 saved, and no others."""
    reply = {
        "answer": answer,
        "reasoning": "",
        "tokens": [{"text": answer, "origin": "bonus"}],
        "ending": ending,
        "problem": "",
        "recentRounds": [],
        "totals": {"rounds": 1, "tokens": 2, "seconds": 1, "hits": 1, "misses": 0},
    }
    return {"question": question, "reply": reply, "isForgotten": is_forgotten}


@pytest.mark.parametrize("place", ["turns", pytest.param("clearedTurns", marks=pytest.mark.slow)])
def test_a_chat_that_the_first_release_saved_opens_whole(tab, served, says, place):
    says("Hello.")
    turns = [saved_turn("a", "A", "done", True), saved_turn("b", "B", "length"), saved_turn("c", "C", None)]
    saved = {"turns": [], "clearedTurns": [], "unsent": "typed", "key": "", "showsColours": True, place: turns}
    tab.page.add_init_script(f"sessionStorage.setItem('saguaro-1', JSON.stringify({json.dumps(saved)}))")
    tab.open(served.url)
    if place == "clearedTurns":
        tab.button("Undo").click()
    expect(tab.questions).to_have_text(["a", "b", "c"])
    expect(tab.page.locator(".assistant .bonus")).to_have_text(["A", "B", "C"])
    expect(tab.page.locator(".note")).to_have_text(["", "The reply hit the length limit.", "Stopped."])
    expect(tab.box).to_have_value("typed")
    tab.button("Retry").click()
    expect(tab.answers.last).to_have_text("Hello.")
    assert tab.sent == [["b", "B", "c"]]
