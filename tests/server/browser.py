"""What the page's tests need besides a server: the page as a user works it, and ways to make a reply go wrong."""

import json
import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit

from playwright.sync_api import expect

from tests.processes import wait_for

COMPLETIONS = "**/v1/chat/completions"

# The text, if any, whose contrast with what lies behind it is below 4.5:1, by WCAG's formula.
FAINT_TEXT = """() => {
  const channels = (colour) => colour.match(/[\\d.]+/g).map(Number);
  const luminance = (colour) => {
    const linear = (value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
    const [red, green, blue] = channels(colour).map((value) => linear(value / 255));
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
  };
  const behind = (element) => {
    const colour = getComputedStyle(element).backgroundColor;
    return channels(colour)[3] === 0 ? behind(element.parentElement) : colour;
  };
  const isFaint = (element, part) => {
    const pair = [getComputedStyle(element, part).color, behind(element)].map(luminance);
    return (Math.max(...pair) + 0.05) / (Math.min(...pair) + 0.05) < 4.5;
  };
  const hasText = (element) => [...element.childNodes].some((node) => node.nodeValue?.trim());
  const faint = [...document.body.querySelectorAll("*")].filter((element) =>
    element.matches("textarea, #key")
      ? isFaint(element) || isFaint(element, "::placeholder")
      : hasText(element) && isFaint(element),
  );
  return faint.map((element) => element.outerHTML);
}"""


class Chat:
    """One tab with the page in it."""

    def __init__(self, page):
        self.page = page
        self.box = page.get_by_label("Message")
        self.questions = page.locator(".user")
        self.answers = page.locator(".assistant")
        self.note = page.locator(".note").last
        self.status = page.get_by_role("status")
        self.sent = []  # the contents of each request's messages
        page.on("request", self._record)

    def _record(self, request):
        if request.url.endswith("/chat/completions"):
            self.sent.append([message["content"] for message in request.post_data_json["messages"]])

    def open(self, url):
        self.page.goto(url)
        expect(self.page.locator("#mode")).to_contain_text("mode")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def send(self, text):
        before = self.questions.count()
        self.box.fill(text)
        self.box.press("Enter")
        expect(self.questions).to_have_count(before + 1)

    def ask(self, text):
        """Sends, and waits until the reply has ended in any way."""
        self.send(text)
        expect(self.button("Send")).to_be_enabled()

    def expect_on_clipboard(self, text):
        """The browser writes to the clipboard in its own time, so this pastes into the box until the text comes."""

        def is_pasted():
            self.box.fill("")
            self.box.press("ControlOrMeta+V")
            return self.box.input_value() == text

        wait_for(is_pasted, 20)

    def colour_tokens(self):
        self.page.get_by_label("Colour tokens").check()

    def answer_with(self, body, status=200, content_type="text/event-stream"):
        """The next request for a reply gets this, and never reaches the server."""
        self.page.route(
            COMPLETIONS, lambda route: route.fulfill(status=status, body=body, content_type=content_type), times=1
        )


def chunk(text, origin="bonus", hit=None, steps=()):
    """One event of a stream: a round of a second that yields one token."""
    timeline = {
        "tokens": [{"text": text, "origin": origin}],
        "hit": hit,
        "verifier": [["wait", 0, 0.2], ["verify", 0.2, 1]],
        "speculator": [[kind, 0.1 * place, 0.1 * (place + 1)] for place, kind in enumerate(steps)],
    }
    return f"data: {json.dumps({'choices': [{'delta': {'content': text}}], 'timeline': timeline})}\n\n"


DONE = "data: [DONE]\n\n"


class Brake:
    """Holds an engine before each round, so that a test decides how far a reply gets."""

    def __init__(self, step):
        self._step = step
        self._rounds = threading.Semaphore(0)

    def step(self):
        self._rounds.acquire()
        return self._step()

    def allow(self, rounds):
        self._rounds.release(rounds)

    def release(self):
        self.allow(10_000)


class Relay:
    """One address for the page, behind which a server can vanish and another can take its place."""

    def __init__(self, served):
        self._served, self._sockets, self._lock = served, [], threading.Lock()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.settimeout(0.05)
        self._is_closing = False
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._thread = threading.Thread(target=self._accept)
        self._thread.start()

    def switch_to(self, served):
        """Cuts every connection. With no server, new ones are dropped too."""
        with self._lock:
            self._served = served
            while self._sockets:
                with self._sockets.pop() as one, suppress(OSError):
                    one.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._is_closing = True
        self._thread.join()
        self._listener.close()
        self.switch_to(None)

    def _accept(self):
        while not self._is_closing:
            with suppress(TimeoutError):
                self._connect(self._listener.accept()[0])

    def _connect(self, client):
        with self._lock:
            if self._served is None:
                return client.close()
            server = socket.create_connection(("127.0.0.1", urlsplit(self._served.url).port))
            self._sockets += [client, server]
        for ends in ((client, server), (server, client)):
            threading.Thread(target=_pass_on, args=ends, daemon=True).start()


def _pass_on(source, sink):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)
