"""The controls work while a reply streams, and the focus is never left nowhere."""

import pytest
from playwright.sync_api import expect

from tests.server.browser import DONE, chunk

# The page's next request for a reply gets a stream that the test writes, event by event.
OPEN_STREAM = """() => {
  const usual = window.fetch;
  const body = new ReadableStream({ start: (stream) => (window.stream = stream) }).pipeThrough(new TextEncoderStream());
  window.fetch = async (path, options) => (path.endsWith("completions") ? new Response(body) : usual(path, options));
}"""
WRITE = """async (event) => {
  window.stream.enqueue(event);
  for (let frame = 0; frame < 3; frame += 1) await new Promise(requestAnimationFrame);
}"""
SCROLL_AND_SELECT = """(pre) => {
  const text = pre.querySelector("code").firstChild;
  pre.scrollLeft = 50;
  getSelection().setBaseAndExtent(text, 0, text, 4);
}"""


@pytest.fixture
def write(chat):
    chat.answer_with(chunk("line\n\n" * 20) + DONE)  # so that the chat scrolls
    chat.ask("first")
    chat.page.evaluate(OPEN_STREAM)
    chat.send("second")
    return lambda event: chat.page.evaluate(WRITE, event)


def test_copy_works_on_a_block_that_grows_and_scrolls_during_the_click(chat, write):
    mouse = chat.page.mouse
    write(chunk("```\none\n"))
    place = chat.button("Copy").bounding_box()
    mouse.move(place["x"] + 10, place["y"] + 10)
    write(chunk("two\n" * 3))
    mouse.down()
    write(chunk("three\n" * 3))
    mouse.up()
    chat.expect_on_clipboard("one" + "\ntwo" * 3 + "\nthree" * 3)
    mouse.move(0, 0)
    write(chunk("four\n" * 60 + "```\n\nThe end"))
    expect(chat.page.get_by_text("The end")).to_be_in_viewport()
    expect(chat.page.locator(".code button")).to_be_in_viewport(ratio=0.9)


def test_focus_selection_and_sideways_scrolling_survive_as_a_block_grows(chat, write):
    block = chat.answers.locator("pre")
    write(chunk("- Run\n  ```\n  " + "wide " * 80))
    chat.button("Copy").focus()
    block.evaluate(SCROLL_AND_SELECT)
    write(chunk("more\n  ```\n\n- Then"))
    expect(block).to_contain_text("more")
    assert block.evaluate("pre => [pre.scrollLeft, String(getSelection())]") == [50, "wide"]
    expect(chat.button("Copy")).to_be_focused()


def test_an_older_reply_says_that_it_was_copied(chat, write):
    chat.page.evaluate("window.setTimeout = () => 0")  # so that the word stays, however slow the machine is
    chat.button("Copy reply").click()
    expect(chat.button("Copied")).to_be_visible()
    write(chunk("more"))
    expect(chat.button("Copied")).to_be_focused()


def test_the_focus_goes_to_the_box_when_stop_vanishes(chat, write):
    chat.button("Stop").focus()
    write(chunk("Hi") + DONE)
    expect(chat.box).to_be_focused()
