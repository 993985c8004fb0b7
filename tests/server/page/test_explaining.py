"""What the page tells."""

import re

import pytest
from playwright.sync_api import expect

from saguaro.config import Settings
from tests.server.browser import DONE, Chat, chunk
from tests.server.conftest import serving
from tests.server.page.samples import KEY, STEPS


def test_it_explains_its_words_and_names_its_bars(chat):
    page = chat.page
    for word in ("target", "draft", "round", "hit", "miss", "bonus"):
        expect(page.locator("dfn", has_text=word)).to_be_in_viewport()
    chat.answer_with(chunk("Hi", steps=STEPS) + DONE)
    chat.ask("Hi")
    colour = "getComputedStyle(one).backgroundColor"
    legend = page.locator("#bars i:visible").evaluate_all(
        f"all => all.map(one => [{colour}, one.parentNode.innerText])"
    )
    bars = page.locator(".lane i").evaluate_all(f"all => all.map(one => [{colour}, one.title.split(',')[0]])")
    assert sorted(bars) == sorted(legend)
    assert len(dict(legend)) == 2 + len(STEPS)


@pytest.mark.parametrize("how", ["tap", pytest.param("keyboard", marks=pytest.mark.slow)])
def test_on_a_phone_or_by_keyboard_every_figure_and_bar_is_explained(browser, served, how):
    with browser.new_context(viewport={"width": 375, "height": 667}, has_touch=True) as context:
        chat = Chat(page := context.new_page())
        chat.open(served.url)
        chat.answer_with(chunk("Hi", steps=STEPS) + DONE)
        chat.ask("Hi")
        expect(page.locator("[title]:not(.lane i)")).to_have_count(0)
        for fold in page.locator("#timeline summary").all():
            fold.tap() if how == "tap" else fold.press("Enter")
        terms, meanings = (page.locator(f"#glossary {tag}").all_inner_texts() for tag in ("dt", "dd"))
        explained = dict(zip(terms, meanings, strict=True))
        assert {"tokens/s", "a round", "hits", *page.locator("#bars li:has(i)").all_inner_texts()} <= set(explained)
        assert explained["verify"] == "The target checks a round's guesses. Mean: 800.0 ms."
        for part in (page.locator("#glossary dd").first, chat.button("Send")):
            expect(part).to_be_in_viewport()


def test_tokens_of_rounds_without_a_cache_are_not_called_misses(chat):
    chat.answer_with(chunk("a") + chunk("b", "drafted") + DONE)
    chat.colour_tokens()
    chat.ask("Hi")
    expect(chat.page.locator("#origins li:visible")).to_have_text(["drafted", "bonus, from the target"])
    expect(chat.page.locator("#log .drafted")).to_have_text("b")
    expect(chat.page.locator("#hits")).to_have_text("\N{EN DASH}")


def test_after_a_restart_it_shows_the_new_mode(tab, small, relay):
    tab.open(relay.url)
    expect(tab.page.locator("#mode")).to_have_text("mode ssd")
    relay.switch_to(None)
    expect(tab.status).to_contain_text("The server cannot be reached.")
    relay.switch_to(small)
    expect(tab.page.locator("#mode")).to_have_text("mode sd")
    expect(tab.page.locator("#about")).to_contain_text("take turns")
    expect(tab.page.locator("#health")).to_be_empty()


def test_it_says_when_the_speculator_is_lost(chat):
    health = {"status": "degraded", "speculator": "restarting", "mode": "ssd"}
    chat.page.route("**/health", lambda route: route.fulfill(json=health))
    expect(chat.status).to_contain_text("degraded")


def test_sending_scrolls_to_the_message_and_a_reply_leaves_a_reader_in_peace(chat, brake):
    scroller = chat.page.locator("#chat")
    to_the_top = "chat => new Promise(done => { chat.onscrollend = () => done(); chat.scrollTop = 0; })"
    chat.answer_with(chunk("line\n\n" * 60) + DONE)
    chat.ask("first")
    expect(chat.button("Copy reply")).to_be_in_viewport()
    scroller.evaluate(to_the_top)
    chat.send("second")
    expect(chat.questions.last).to_be_in_viewport()
    expect(chat.note).to_contain_text("Waiting for the server")
    expect(chat.note).to_be_in_viewport()
    scroller.evaluate(to_the_top)
    brake.release()
    expect(chat.button("Copy reply")).to_have_count(2)
    expect(chat.note).to_be_empty()
    expect(chat.page.locator("#about")).to_be_in_viewport()


def test_by_keyboard_with_a_key_it_shows_speculation(tab, target, draft):
    page, field = tab.page, tab.page.get_by_label("API key")
    settings = Settings(target, draft, mode="ssd", lookahead=3, cache_budget=2, backup="draft", max_model_len=400)
    with serving(settings, api_key=KEY) as served:
        served.parts.input_processor.defaults.__dict__.update(seed=1, ignore_eos=True, max_tokens=150)
        tab.open(served.url)
        expect(field).to_have_accessible_description(re.compile("--api-key or SAGUARO_API_KEY"))
        for wrong in ("wrong", "鍵🔑", "bell\a"):
            expect(field).to_be_focused()
            page.keyboard.insert_text(wrong)
            page.keyboard.press("Enter")
            expect(page.get_by_role("alert")).to_have_text("That is not this server's key.")
        page.keyboard.type(f"{KEY}\n")
        expect(tab.box).to_be_focused()

        page.reload()
        expect(page.locator("#model")).to_have_text("tiny")
        expect(field).to_be_hidden()
        tab.colour_tokens()
        tab.ask("Hello")
        for shown in ("#log .hit", "#log .miss", "#log .bonus", "#verifier .verify", "#speculator i"):
            expect(page.locator(shown).first).to_be_attached()
        assert float(page.inner_text("#speed")) > 0 < int(page.inner_text("#hits").rstrip("%"))
