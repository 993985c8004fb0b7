"""No request hurts another: bounds, work that stops, silent connections, and the log."""

import json
import logging
import resource
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from benchmarks.server import limit_cases
from saguaro.cancellation import checkpoint
from saguaro.codec import limits
from saguaro.config import Settings
from saguaro.text import tokenizer
from tests.processes import wait_for
from tests.server.conftest import serving
from tests.server.test_operation import CHAT, COMPLETE, HELLO, LONG, process, raw_request

TOOL = {"type": "function", "function": {"name": "f"}}
LARGE_TOOL = {"type": "function", "function": {"name": "f", "parameters": {"title": "x" * limits.SCHEMA_CHARACTERS}}}


def calls_with_arrays():
    """Each call is within the limit, and the two together are past it."""
    function = {"name": "f", "arguments": json.dumps({"a": [[]] * (limits.CONTAINERS // 2)})}
    return [{"role": "assistant", "tool_calls": [{"id": "1", "function": function}] * 2}]


def call_items_with_arrays():
    return [{"type": "function_call", **call["function"]} for call in calls_with_arrays()[0]["tool_calls"]]


def one_turn(role, **fields):
    """A single message, with more of something than there may be messages."""
    return [{"role": role} | {name: [item] * (limits.MESSAGES + 1) for name, item in fields.items()}]


@pytest.mark.parametrize(
    ("path", "make", "cause"),
    [
        (COMPLETE, lambda: {"logit_bias": dict.fromkeys(range(700_000), "")}, "more than 300000 keys"),
        (COMPLETE, lambda: {"logit_bias": dict.fromkeys(range(limits.BIASES + 1), 1)}, "at most 262144"),
        (COMPLETE, lambda: {"logit_bias": dict.fromkeys(range(limits.BIASES), "")}, "logit_bias must be"),
        (COMPLETE, lambda: {"other": [[]] * limits.CONTAINERS}, "objects and arrays"),
        (COMPLETE, lambda: {"prompt": [1] * (limits.VALUES + 2)}, "values"),
        (COMPLETE, lambda: {"prompt": ["a"] * 16, "logit_bias": dict.fromkeys(range(99_999), 1)}, "too many prompts"),
        (CHAT, lambda: {"messages": HELLO * (limits.MESSAGES + 1)}, "at most 16384"),
        (CHAT, lambda: {"chat_template_kwargs": dict.fromkeys(range(limits.TEMPLATE_VARIABLES + 1))}, "at most 1024"),
        (CHAT, lambda: {"tools": [TOOL] * (limits.TOOLS + 1)}, "at most 1024"),
        (CHAT, lambda: {"tools": [LARGE_TOOL], "tool_choice": "required"}, "tools: the schema is longer"),
        (CHAT, lambda: {"messages": calls_with_arrays()}, "arguments have more than 131072 objects and arrays"),
        ("/v1/messages", lambda: {"messages": HELLO * (limits.MESSAGES + 1)}, "at most 16384"),
        ("/v1/messages", lambda: {"messages": one_turn("user", content={"type": "tool_result"})}, "16384 messages"),
        ("/v1/messages", lambda: {"messages": one_turn("assistant", content={"type": "tool_use"})}, "16384 calls"),
        (CHAT, lambda: {"messages": one_turn("assistant", tool_calls=TOOL)}, "16384 calls"),
        ("/api/chat", lambda: {"messages": one_turn("assistant", tool_calls=TOOL)}, "16384 calls"),
        (CHAT, lambda: {"chat_template_kwargs": {"tools": [TOOL] * (limits.TOOLS + 1)}}, "more than 1024 tools"),
        ("/v1/responses", lambda: {"input": [{"type": "mcp_call"}] * 9000, "prompt": None}, "16384 messages"),
        ("/v1/responses", lambda: {"input": call_items_with_arrays(), "prompt": None}, "arguments have more than"),
        ("/v1/responses", lambda: {"input": HELLO * (limits.MESSAGES + 1), "prompt": None}, "at most 16384"),
        ("/api/chat", lambda: {"messages": one_turn("tool", images="")}, "16384 images"),
        ("/api/chat", lambda: {"messages": [{"role": "user", "images": [""] * 200}] * 100}, "16384 images"),
        ("/api/generate", lambda: {"images": [""] * (limits.MESSAGES + 1)}, "16384 images"),
        ("/api/chat", lambda: {"options": {"stop": ["x"] * 65}}, "at most 64"),
        ("/detokenize", lambda: {"tokens": [1] * (limits.TOKENIZED + 1)}, "at most 1048576"),
    ],
)
def test_past_its_limit_an_input_is_refused(served, path, make, cause):
    body = json.dumps({"prompt": "a", "messages": HELLO} | make(), separators=(",", ":"))
    response = served.http.post(path, content=body)
    assert (response.status_code, cause in response.text) == (400, True), response.text


@pytest.mark.parametrize(("limit", "cause"), [("PROMPT_TOKENS", "tokens times n"), ("SCORES", "would get more than")])
def test_fields_that_multiply_have_a_limit_together(served, monkeypatch, limit, cause):
    monkeypatch.setattr(limits, limit, 100)
    body = {"prompt": [[1] * 20] * 2, "echo": True, "logprobs": 0, "max_tokens": 1}
    assert served.http.post(COMPLETE, json=body | {"n": 2}).status_code == 200
    assert cause in served.http.post(COMPLETE, json=body | {"n": 3}).text


@pytest.mark.parametrize(("path", "field"), [("/tokenize", "prompt"), (COMPLETE, "prompt"), ("/v1/responses", "input")])
def test_a_huge_text_is_refused_without_being_tokenized_whole(served, monkeypatch, path, field):
    pieces = []
    monkeypatch.setattr(limits, "TOKENIZED", 100_000)
    monkeypatch.setattr(tokenizer, "checkpoint", lambda: pieces.append(1))
    assert served.http.post(path, json={field: "7" * (limits.BODY_BYTES - 99)}).status_code == 400
    assert 1 <= len(pieces) <= 2


def test_large_bodies_take_turns_and_small_ones_pass(served, monkeypatch):
    monkeypatch.setattr(limits, "WORKING_BYTES", 1500)
    at_work, go_on = [], threading.Event()
    input_processor = served.parts.input_processor
    encode = input_processor.tokenizer.encode

    def slow_if_large(text, *arguments, **options):
        if len(text) > 900:
            at_work.append(text)
            go_on.wait(30)
        return encode(text, *arguments, **options)

    monkeypatch.setattr(input_processor.tokenizer, "encode", slow_if_large)
    with ThreadPoolExecutor(3) as clients:
        large = [clients.submit(served.http.post, "/tokenize", json={"prompt": "7" * 1000}) for _ in range(3)]
        wait_for(lambda: at_work)
        for _ in range(5):
            assert served.http.post(COMPLETE, json={"prompt": "a"}).status_code == 200
        assert len(at_work) == 1
        go_on.set()
    assert [one.result().json()["count"] for one in large] == [1001] * 3


def test_work_stops_when_its_client_leaves(served, monkeypatch):
    """Enough requests to take every thread, and each would go on for minutes."""
    at_work = set()
    encode = served.parts.input_processor.tokenizer.encode

    def endless(text, *arguments, **options):
        at_work.add(threading.get_ident())
        try:
            for _ in range(20_000 if text == "costly" else 0):
                checkpoint()
                time.sleep(0.01)
        finally:
            at_work.remove(threading.get_ident())
        return encode(text, *arguments, **options)

    monkeypatch.setattr(served.parts.input_processor.tokenizer, "encode", endless)
    with ExitStack() as clients:
        for _ in range(limits.WORKERS + 4):
            clients.enter_context(raw_request(served, {"prompt": "costly"}))
        wait_for(lambda: len(at_work) == limits.WORKERS)
        assert served.http.get("/health").status_code == 200
    assert served.http.post(COMPLETE, json={"prompt": "a"}).status_code == 200
    wait_for(lambda: not at_work, 20)


def test_the_bodies_that_are_held_have_a_limit(served, monkeypatch):
    monkeypatch.setattr(limits, "HELD_BYTES", 150_000)
    statuses = [
        served.http.post("/tokenize", json={"prompt": "a" * size}).status_code for size in (10**5, 10**6, 10**5)
    ]
    assert statuses == [200, 429, 200]


def connect(served, start):
    link = socket.create_connection(("127.0.0.1", int(served.url.rpartition(":")[2])), timeout=30)
    link.sendall(start)
    return link


def test_neither_a_missing_key_nor_an_open_route_waits_for_a_body(target):
    with serving(Settings(target), api_key="sesame") as served:
        for line, status in ((b"POST /v1/completions", b"401"), (b"GET /health", b"200")):
            with connect(served, line + b" HTTP/1.1\r\nHost: x\r\nContent-Length: 8000000\r\n\r\n") as link:
                assert link.recv(99).split()[1] == status


def test_headers_that_never_end_are_dropped_even_after_a_first_request(served, monkeypatch):
    monkeypatch.setattr(limits, "HEADERS_S", 0.3)
    with connect(served, b"") as silent, connect(served, b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n") as second:
        reply = b""
        while not reply.endswith(b"}"):
            reply += second.recv(999)
        second.sendall(b"GET /hea")
        assert silent.recv(9) == second.recv(9) == b""


def test_silent_connections_cannot_use_up_the_open_files_and_two_interrupts_end_it_cleanly(target, tmp_path):
    log = tmp_path / "log"
    with process(log, target, "--no-log-requests") as (server, served), ExitStack() as links:
        resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (128, 128))
        for _ in range(140):
            links.enter_context(connect(served, b"POST /v1/completions HTTP/1.1\r\nHo"))
        assert served.http.post(COMPLETE, json={"prompt": "a"}).status_code == 200
        for _ in range(20):
            with connect(served, b"nonsense\r\n\r\n") as link:
                link.recv(99)

        with served.http.stream("POST", COMPLETE, json=LONG | {"stream": True, "n": 128}) as response:
            lines = response.iter_lines()
            next(lines)
            server.send_signal(signal.SIGINT)
            wait_for(lambda: not is_listening(served))
            server.send_signal(signal.SIGINT)
            assert server.wait(30) == 130
    logged = log.read_text().partition("Serving")[2]
    assert "Traceback" not in logged and "POST" not in logged and logged.count("\n") < 8, logged


def is_listening(served):
    with suppress(ConnectionError), connect(served, b""):
        return True
    return False


def test_each_request_is_logged_without_its_text(served, caplog):
    caplog.set_level(logging.INFO, "saguaro.server.request_log")
    served.http.get("/health")
    served.http.post(COMPLETE, json={"prompt": "PRIVATE", "max_tokens": 3, "ignore_eos": True})
    served.http.post("/api/chat?PRIVATE", json={"messages": "PRIVATE"})
    served.http.get("/%1b[2J%0a")
    wait_for(lambda: len(caplog.messages) == 3)
    answered, refused, unknown = caplog.messages
    assert answered.startswith("POST /v1/completions 200 total_s=") and "first_token_s=" in answered
    assert answered.endswith("prompt_tokens=8 cached_tokens=0 output_tokens=3 finish=length")
    assert refused.startswith("POST /api/chat 400 ") and unknown.startswith("GET /%1B%5B2J%0A 404 ")
    assert "PRIVATE" not in caplog.text


@pytest.mark.parametrize("make", [limit_cases.chained, limit_cases.all_ofs])
def test_a_schema_that_ends_its_compiler_ends_only_its_request(served, make):
    response = served.http.post(COMPLETE, json={"prompt": "a", "guided_json": make(2000, "a")})
    assert (response.status_code, "cannot be used" in response.text) == (400, True)
    assert served.http.post(COMPLETE, json={"prompt": "a", "guided_regex": "b"}).json()["choices"][0]["text"] == "b"
