"""Takes the README's picture of the chat page, while a real pair of models answers in mode `ssd`. It needs Chromium."""

import argparse
import shutil
from pathlib import Path

from playwright.sync_api import ViewportSize, expect, sync_playwright

from benchmarks.server.serving import running_server

QUESTION = "In three sentences, how does a cactus survive in the desert?"
WINDOW: ViewportSize = {"width": 900, "height": 680}
PATIENCE_MS = 120_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    with (
        running_server([options.model, "--draft", options.draft, "--mode", "ssd"]) as (url, _),
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        page = browser.new_page(viewport=WINDOW)
        page.goto(url)
        expect(page.locator("#mode")).to_contain_text("mode")
        page.get_by_label("Colour tokens").check()
        page.get_by_label("Message").fill(QUESTION)
        page.get_by_label("Message").press("Enter")
        expect(page.locator(".assistant")).to_have_count(1, timeout=PATIENCE_MS)
        expect(page.get_by_role("button", name="Send", exact=True)).to_be_enabled(timeout=PATIENCE_MS)
        page.screenshot(path=options.picture)


if __name__ == "__main__":
    main()
