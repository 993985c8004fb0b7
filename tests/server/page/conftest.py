"""The page, in headless Chromium."""

import shutil
from contextlib import closing

import pytest
from playwright.sync_api import expect, sync_playwright

from saguaro.config import Settings
from tests.server.browser import Brake, Chat, Relay
from tests.server.conftest import serving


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
        served.parts.input_processor.defaults.__dict__.update(seed=1, ignore_eos=True)
        yield served


@pytest.fixture
def relay(served):
    with closing(Relay(served)) as relay:
        yield relay
