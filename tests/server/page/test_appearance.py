"""Small windows and dark mode."""

import pytest
from playwright.sync_api import expect

from tests.server.browser import DONE, FAINT_TEXT, chunk
from tests.server.page.samples import MARKDOWN


@pytest.mark.parametrize(("width", "height"), [(375, 553), (844, 340)])
def test_in_a_small_window_the_chat_has_most_of_the_height(tab, served, width, height):
    page = tab.page
    page.set_viewport_size({"width": width, "height": height})
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": [{"id": "a-long-name/" * 12}]}))
    tab.open(served.url)
    tab.answer_with(chunk(MARKDOWN) + DONE)
    tab.ask("word" * 60)
    one_line = tab.box.bounding_box()["height"]
    tab.box.fill("line\n" * 40)
    assert tab.box.bounding_box()["height"] > 1.5 * one_line
    assert page.locator("#chat").bounding_box()["height"] > height / 2
    assert page.locator("html, #chat").evaluate_all("all => all.map(one => one.scrollWidth - one.clientWidth)") == [
        0,
        0,
    ]
    tab.colour_tokens()
    page.get_by_text("Timeline").click()
    for part in (tab.button("Send"), tab.button("Clear"), page.locator("#mode"), page.locator("#speculator")):
        expect(part).to_be_in_viewport(ratio=1)


def test_all_text_has_contrast_in_light_and_dark(chat):
    page = chat.page
    tokens = "".join(chunk(" token", origin) for origin in ("hit", "miss", "drafted", "bonus"))
    thought = chunk("[a link](mailto:someone) `code`").replace('"content"', '"reasoning"')
    chat.answer_with(thought + chunk(f"{MARKDOWN}\n\n> quoted") + tokens)  # and no end, for a warning
    chat.send("Hi")
    expect(page.locator(".note.warning")).to_be_visible()
    for colours in (False, True):
        page.get_by_label("Colour tokens").set_checked(colours)
        expect(page.locator("#log .drafted" if colours else "#log a")).to_be_visible()
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            assert page.evaluate(FAINT_TEXT) == []
