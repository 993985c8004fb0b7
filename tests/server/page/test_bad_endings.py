"""Replies that end badly."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.server.browser import DONE, chunk
from tests.server.page.samples import LONG


@pytest.mark.parametrize("how", ["Stop", "Clear", "reload"])
def test_a_stopped_reply_is_kept_and_marked(chat, says, brake, how):
    says(LONG)
    chat.send("Count")
    brake.allow(3)
    expect(chat.answers).to_contain_text("One")
    if how == "reload":
        chat.page.reload()
    else:
        chat.button(how).click()
    if how == "Clear":
        chat.button("Undo").click()
    expect(chat.note).to_have_text(re.compile("^Stopped.$|cut short"))
    expect(chat.answers).to_contain_text("One")
    brake.release()
    chat.button("Retry").click()
    expect(chat.answers).to_have_text([LONG])


def test_a_server_that_vanishes_during_a_reply(tab, served, says, brake, relay):
    says(LONG)
    tab.open(relay.url)
    tab.send("Count")
    brake.allow(3)
    expect(tab.answers).to_contain_text("One")
    relay.switch_to(None)
    expect(tab.note).to_have_text("The reply was cut short. The connection to the server was lost.")
    tab.button("Retry").click()
    expect(tab.note).to_have_text("The reply was cut short. The server cannot be reached.")
    expect(tab.answers).to_contain_text("One")
    brake.release()
    relay.switch_to(served)
    tab.button("Retry").click()
    expect(tab.answers).to_have_text([LONG])
    expect(tab.note).to_be_empty()


def test_whatever_else_answers_gets_a_plain_message_and_retry(chat):
    def error(message):
        return json.dumps({"error": {"message": message}})

    lost = "The connection to the server was lost."
    for status, body, note in (
        (502, "<html><h1>Bad Gateway</h1></html>", "The server is not available (HTTP 502)."),
        (500, '{"detail": "not our shape"}', "The server is not available (HTTP 500)."),
        (429, error("the queue is full"), "The server says: the queue is full"),
        (200, "<html>Sign in to this network</html>", lost),
        (200, chunk("Hel") + "data: {garbled\n\n", f"The reply was cut short. {lost}"),
        (200, chunk("Hel") + f"data: {error('it failed')}\n\n", "The reply was cut short. The server says: it failed"),
        (200, DONE, "The model gave no answer."),
    ):
        chat.answer_with(body, status)
        chat.ask("Hi")
        expect(chat.note).to_have_text(note)
        expect(chat.button("Retry")).to_be_visible()
    chat.button("Retry").click()
    expect(chat.answers.last).to_have_text("Hello.")
    assert chat.sent[-1] == ["Hi", "Hel", "Hi", "Hel", "Hi"]


def test_keep_alive_lines_and_chunks_without_a_choice_are_passed_over(chat):
    stream = ": keep-alive\n\n" + chunk("Hel") + 'data:{"choices": []}\n\n' + chunk("lo") + DONE
    chat.answer_with(stream.replace("\n", "\r\n"))
    chat.ask("Hi")
    expect(chat.answers).to_have_text("Hello")
    expect(chat.note).to_be_empty()


def test_a_full_context_is_named_and_the_chat_can_go_on(tab, small):
    tab.open(small.url)
    tab.ask("first")
    expect(tab.note).to_have_text("The reply hit the length limit.")
    expect(tab.button("New chat")).to_be_visible()
    tab.answer_with(chunk("x" * 160) + DONE)  # so that forgetting half of the chat is too little
    tab.ask("second")
    tab.ask("third")
    expect(tab.note).to_have_text("The chat is too long for the model. Its context holds 160 tokens.")
    tab.button("Retry without older messages").click()
    expect(tab.note).to_have_text("The reply hit the length limit.")
    assert tab.sent[-2:] == [["second", "x" * 160, "third"], ["third"]]
    expect(tab.questions).to_have_text(["first", "second", "third"])
    expect(tab.page.locator(".horizon:visible ~ .user")).to_have_text(["third"])

    tab.button("New chat").click()
    expect(tab.questions).to_have_count(0)
    tab.ask("x" * 200)
    expect(tab.note).to_contain_text("This message by itself is too long")
    expect(tab.page.locator(".actions button")).to_have_text(["New chat", "Edit"])
