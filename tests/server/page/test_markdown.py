"""Markdown, and what a message cannot do."""

import re

from playwright.sync_api import expect

from tests.server.page.samples import CODE, MARKDOWN, MARKUP


def test_markup_stays_text_in_both_views_and_nothing_comes_from_elsewhere(tab, served, says):
    page, fetched, problems = tab.page, [], []
    page.on("request", lambda request: fetched.append(request.url))
    page.on("console", lambda message: problems.append(message.text))
    image = f"{served.url}/picture.png"  # which the security policy alone would let through
    says(f"{MARKUP}\n\n![a]({image}) [b](javascript:window.ran=1)\n\n```<i>\n{MARKUP}\n```\n\n{MARKDOWN}")
    policy = page.goto(served.url).headers["content-security-policy"]
    assert policy == "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; form-action 'none'"
    tab.ask(MARKUP)
    expect(tab.questions).to_have_text(MARKUP)
    [link] = page.locator("#log a").all()
    assert [link.get_attribute(name) for name in ("href", "target", "rel")] == [image, "_blank", "noreferrer"]
    for colours in (False, True):
        page.get_by_label("Colour tokens").set_checked(colours)
        expect(page.locator("#log pre")).to_have_count(0 if colours else 2)
        assert tab.answers.inner_text().count(MARKUP) == 2
        assert page.locator("#log :is(img, script, b, i)").count() == 0
    assert page.evaluate("window.ran") is None
    assert all(url.startswith(served.url) and url != image for url in fetched)
    assert not problems


def test_markdown_is_drawn_and_copied_with_or_without_the_clipboard_api(chat, says):
    page = chat.page
    says(MARKDOWN)
    chat.ask("Code, please")
    expect(chat.answers.locator("h1, li strong, li code, td")).to_have_text(["Title", "bold", "code", "1", "2"])
    expect(chat.answers.locator("td").last).to_have_css("text-align", re.compile("right"))
    for name, text in (("Copy", CODE), ("Copy reply", MARKDOWN)):
        chat.button(name).click()
        chat.expect_on_clipboard(text)
        page.evaluate("delete Navigator.prototype.clipboard")  # as over plain HTTP from another machine


def test_reasoning_is_apart_from_the_answer_and_is_not_sent_back(chat, says):
    says("<think>\nIs it four?\n</think>\n\nfour")
    chat.ask("Two and two?")
    reasoning = chat.page.locator(".reasoning .text")
    expect(reasoning).to_have_text("Is it four?")
    expect(reasoning).to_be_visible()
    expect(chat.answers).to_have_text("four")
    chat.colour_tokens()
    expect(reasoning).to_have_text("<think> Is it four? </think>")
    expect(chat.answers).to_have_text("four")
    says("Yes.")
    chat.ask("Sure?")
    assert chat.sent[-1] == ["Two and two?", "four", "Sure?"]
    expect(chat.page.locator(".reasoning").last).to_be_hidden()
