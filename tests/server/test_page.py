"""The page, in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from saguaro.config import Settings
from tests.server.conftest import serving

MARKUP = "<img src=x onerror='window.ran=1'><script>window.ran=1</script><b>&amp;</b>"


@pytest.fixture
def page():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path) as browser:
        yield browser.new_page(viewport={"width": 340, "height": 640})


def test_markup_stays_text_in_a_narrow_window_and_nothing_comes_from_elsewhere(page, served, says):
    says(MARKUP)
    fetched, problems = [], []
    page.on("request", lambda request: fetched.append(request.url))
    page.on("console", lambda message: problems.append(message.text))
    page.goto(served.url)
    page.get_by_label("Message").fill(MARKUP)
    page.keyboard.press("Enter")
    for role in ("user", "assistant"):
        expect(page.locator(f".{role}")).to_have_text(MARKUP)
    assert page.locator("#log :is(img, script, b)").count() == 0
    assert page.evaluate("[window.ran, document.documentElement.scrollWidth]") == [None, 340]
    assert all(url.startswith(served.url) for url in fetched)
    assert not problems


def test_by_keyboard_with_a_key_it_shows_speculation(page, target, draft):
    with serving(
        Settings(target, draft, mode="ssd", lookahead=3, cache_budget=2, backup="draft", max_model_len=400),
        api_key="sesame",
    ) as served:
        served.parts.intake.defaults.__dict__.update(seed=1, ignore_eos=True, max_tokens=150)
        page.goto(served.url)
        for key, focus in (("wrong", "API key"), ("sesame", "Message")):
            expect(page.get_by_label("API key")).to_be_focused()
            page.keyboard.type(key + "\n")
            expect(page.get_by_role("alert", include_hidden=True)).to_have_text(
                "the API key is missing or wrong" * (key == "wrong")
            )
            expect(page.get_by_label(focus)).to_be_focused()
        page.keyboard.type("Hello\n")
        for shown in ("#log .hit", "#log .miss", "#log .bonus", "#verifier .verify", "#speculator i"):
            expect(page.locator(shown).first).to_be_attached()
        expect(page.locator("#send")).to_have_text("Send")
        assert float(page.inner_text("#speed")) > 0 < int(page.inner_text("#hits").rstrip("%"))

        page.keyboard.insert_text("x" * 400)
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("too long")
        expect(page.get_by_label("Message")).to_have_value("x" * 400)
