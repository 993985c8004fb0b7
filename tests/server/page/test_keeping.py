"""Nothing that was typed is lost."""

import pytest
from playwright.sync_api import expect

from tests.server.browser import COMPLETIONS, chunk
from tests.server.page.samples import STEPS


@pytest.mark.parametrize("ending", ["failure", "Esc"])
def test_neither_the_sent_text_nor_the_next_is_lost(chat, ending):
    held = []
    chat.page.route(COMPLETIONS, lambda route: held.append(route), times=1)
    chat.send("first")
    chat.box.fill("second")
    chat.box.press("Enter")  # which must wait for the reply
    if ending == "Esc":
        chat.box.press("Escape")
    else:
        while not held:
            chat.page.wait_for_timeout(10)
        held[0].abort()
    expect(chat.note).to_have_text(
        {"failure": "The server cannot be reached.", "Esc": "Stopped before the reply began."}[ending]
    )
    expect(chat.questions).to_have_text(["first"])
    expect(chat.box).to_have_value("second")
    chat.button("Edit").click()
    expect(chat.box).to_have_value("first\n\nsecond")
    expect(chat.questions).to_have_count(0)


def test_the_chat_and_the_unsent_text_outlive_a_reload_and_going_back(chat, served):
    page = chat.page
    chat.ask("first")
    chat.colour_tokens()
    chat.box.fill("unsent")
    speed = page.inner_text("#speed")
    for leave in (page.reload, lambda: (page.goto(f"{served.url}/health"), page.go_back())):
        leave()
        expect(chat.questions).to_have_text(["first"])
        expect(chat.answers).to_have_text(["Hello."])
        expect(chat.box).to_have_value("unsent")
        expect(page.locator("#log .bonus").first).to_be_visible()
        expect(page.locator("#speed")).to_have_text(speed)
    chat.ask("second")
    assert chat.sent[-1] == ["first", "Hello.", "second"]


def test_a_browser_without_storage_still_chats_and_says_what_a_reload_costs(tab, served, says):
    says("Hello.")
    tab.page.add_init_script("Object.defineProperty(window, 'sessionStorage', { get() { throw new Error(); } })")
    tab.open(served.url)
    tab.ask("Hi")
    expect(tab.answers).to_have_text("Hello.")
    expect(tab.page.get_by_text("a reload would lose it")).to_be_visible()
    with tab.page.expect_event("dialog") as asked:
        tab.page.close(run_before_unload=True)
    assert asked.value.type == "beforeunload"
    # Chromium may crash if its context is closed while a page is half closed.
    with tab.page.expect_event("close"):
        asked.value.accept()


def test_text_typed_while_the_page_loads_joins_the_saved_text(chat):
    held = []
    chat.box.fill("saved")
    chat.page.route("**/page.js", lambda route: held.append(route))
    chat.page.reload(wait_until="commit")
    chat.box.fill("early")
    while not held:
        chat.page.wait_for_timeout(10)
    held[0].continue_()
    expect(chat.box).to_have_value("early\n\nsaved")


def test_a_double_click_sends_one_message_and_does_not_cancel_it(chat, brake):
    chat.box.fill("once")
    chat.button("Send").dblclick(delay=50)
    expect(chat.note).to_contain_text("Waiting")
    brake.release()
    expect(chat.button("Copy reply")).to_be_visible()
    expect(chat.answers).to_have_text(["Hello."])
    expect(chat.note).to_be_empty()
    assert chat.sent == [["once"]]


def test_a_double_click_on_retry_asks_once_even_if_that_fails_at_once(chat):
    chat.page.route(COMPLETIONS, lambda route: route.abort())
    chat.ask("once")
    chat.button("Retry").click()
    expect(chat.button("Retry")).to_be_visible()
    chat.button("Retry").dispatch_event("click", {"detail": 2})
    chat.ask("next")
    assert chat.sent == [["once"], ["once"], ["next"]]


def test_clear_takes_figures_timeline_and_error_and_can_be_undone(chat, says):
    page = chat.page
    chat.answer_with(chunk("Hel") + chunk("lo", "hit", True, STEPS).replace("0.2, 1]", "0.2, 1.5]"))
    chat.ask("first")
    chat.box.fill("unsent")
    figures, bars = page.locator("#figures b"), page.locator(".lane i")

    def expect_everything():
        expect(figures).to_have_text(["2.0", "1.00", "100%"])
        expect(bars).to_have_count(9)
        expect(chat.note).to_contain_text("cut short")
        expect(chat.answers).to_have_text(["Hello"])

    expect_everything()
    chat.button("Clear").dblclick(delay=50)
    expect(figures).to_have_text(["\N{EN DASH}"] * 3)
    expect(bars).to_have_count(0)
    expect(page.locator("#log")).to_be_empty()
    expect(page.locator("#span")).to_be_empty()
    expect(chat.box).to_have_value("unsent")
    page.reload()
    chat.button("Undo").click()
    expect_everything()
    chat.button("Clear").click()
    expect(chat.questions).to_have_count(0)
    chat.ask("afresh")
    assert chat.sent[-1] == ["afresh"]
