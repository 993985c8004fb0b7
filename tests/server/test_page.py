"""The page, in headless Chromium."""

import json
import re
import shutil
from contextlib import closing

import pytest
from playwright.sync_api import expect, sync_playwright

from saguaro.config import Settings
from tests.server.browser import COMPLETIONS, DONE, FAINT_TEXT, Brake, Chat, Relay, chunk
from tests.server.conftest import serving

KEY = "ключ-1"
MARKUP = "<img src=x onerror='window.ran=1'><script>window.ran=1</script><b>&amp;</b>"
CODE = 'if a < b:\n    print("<b>' + "wide " * 30 + '</b>")'
MARKDOWN = f"# Title\n\n- **bold** and `code`\n\n```python\n{CODE}\n```\n\n| a | b |\n| - | -: |\n| 1 | 2 |"
STEPS = ("prefill", "plan", "ahead", "draft", "backup")
LONG = "One two three four five six seven eight nine ten."


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium")
    expect.set_options(timeout=30_000)  # a busy machine may be slow, which is no failure
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path) as browser:
        yield browser


@pytest.fixture
def tab(browser):
    with browser.new_context(viewport={"width": 900, "height": 640}) as context:
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        yield Chat(page)
    assert not errors


@pytest.fixture
def chat(tab, served, says):
    says("Hello.")
    tab.open(served.url)
    return tab


@pytest.fixture
def brake(served, says, monkeypatch):
    brake = Brake(served.parts.engine.step)
    monkeypatch.setattr(served.parts.engine, "step", brake.step)
    yield brake
    brake.release()


@pytest.fixture(scope="module")
def small(target, draft):
    """A server in mode sd, whose replies go on until its context is full."""
    with serving(Settings(target, draft, mode="sd", lookahead=3, max_model_len=160)) as served:
        served.parts.intake.defaults.__dict__.update(seed=1, ignore_eos=True)
        yield served


@pytest.fixture
def relay(served):
    with closing(Relay(served)) as relay:
        yield relay


# Markdown, and what a message cannot do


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
        chat.box.fill("")
        chat.box.press("ControlOrMeta+V")
        expect(chat.box).to_have_value(text)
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


# Nothing that was typed is lost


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


# Replies that end badly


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
    expect(tab.note).to_have_text("The chat is too long for the model.")
    tab.button("Retry without older messages").click()
    expect(tab.note).to_have_text("The reply hit the length limit.")
    assert tab.sent[-2:] == [["second", "x" * 160, "third"], ["third"]]
    expect(tab.questions).to_have_text(["first", "second", "third"])
    expect(tab.page.locator(".horizon:visible + .user")).to_have_text(["third"])

    tab.button("New chat").click()
    expect(tab.questions).to_have_count(0)
    tab.ask("x" * 200)
    expect(tab.note).to_have_text("The chat is too long for the model.")
    expect(tab.page.locator(".actions button")).to_have_text(["New chat", "Edit"])


# What the page tells


def test_it_explains_its_words_its_bars_and_its_figures(chat):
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
    expect(page.locator("#figures > [title] > b")).to_have_count(3)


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
        served.parts.intake.defaults.__dict__.update(seed=1, ignore_eos=True, max_tokens=150)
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


# Small windows and dark mode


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
